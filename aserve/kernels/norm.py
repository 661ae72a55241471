"""RMS normalisation of rows, optionally added onto a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import await_inputs, chained, opaque, power_of_two, release_next


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """`weight` is float32. A residual is consumed: it may be updated in place."""
    if not x.is_cuda:
        return reference_rms_norm(x, weight, eps, residual)
    out = x.new_empty(x.shape) if residual is None else residual
    triton_rms_norm(out, x, weight, eps, residual is not None)
    return out


def reference_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    normed = torch.rms_norm(x.float(), weight.shape, weight, eps)
    return (normed if residual is None else normed + residual).to(x.dtype)


@opaque("out")
def triton_rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float, accumulate: bool) -> None:
    rows, width = x.shape
    block = power_of_two(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(rows,)](out, x, weight, eps, x.stride(0), width, block, accumulate, num_warps=warps, **chained(x.device))


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    x_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0.0)
    await_inputs(CHAINED)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * gain
    if ACCUMULATE:
        value += tl.load(out + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value, inside)
