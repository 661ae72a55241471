"""RMSNorm of rows, optionally added onto a residual."""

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
    triton_rms_norm(out, x, weight, eps, accumulate=residual is not None)
    return out


def reference_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    normed = torch.rms_norm(x.float(), weight.shape, weight, eps)
    return (normed if residual is None else normed + residual).to(x.dtype)


@custom_op("out")
def triton_rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float, accumulate: bool) -> None:
    num_rows, hidden_size = x.shape
    block = next_power_of_2(hidden_size)
    _rms_norm[(num_rows,)](
        out=out,
        x=x,
        weight=weight,
        eps=eps,
        x_stride=x.stride(0),
        HIDDEN_SIZE=hidden_size,
        BLOCK=block,
        ACCUMULATE=accumulate,
        num_warps=min(max(block // 512, 1), 16),
        **pdl_options(x.device),
    )


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    x_stride: int,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    offs = tl.arange(0, BLOCK)
    mask = offs < HIDDEN_SIZE
    norm_weight = tl.load(weight + offs, mask, 0.0)
    pdl_wait(PDL)
    y = tl.load(x + row * x_stride + offs, mask, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps) * norm_weight
    if ACCUMULATE:
        y += tl.load(out + row * HIDDEN_SIZE + offs, mask, 0.0).to(tl.float32)
    tl.store(out + row * HIDDEN_SIZE + offs, y, mask)
