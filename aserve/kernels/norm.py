"""RMS normalisation of rows, optionally added onto a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import custom_op, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait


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


@custom_op("out")
def triton_rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float, accumulate: bool) -> None:
    rows, width = x.shape
    block = next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(rows,)](
        out, x, weight, eps, x.stride(0), width, block, accumulate, num_warps=warps, **pdl_options(x.device)
    )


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
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    norm_weight = tl.load(weight + column, inside, 0.0)
    pdl_wait(PDL)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * norm_weight
    if ACCUMULATE:
        value += tl.load(out + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value, inside)
