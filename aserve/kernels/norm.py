"""RMSNorm of rows, optionally added onto a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import custom_op, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, out_scale: Tensor | None = None
) -> Tensor:
    """`(residual + rms_norm(x)) * out_scale`. `weight` is float32. A residual may be updated in place."""
    if not x.is_cuda:
        return reference_rms_norm(x, weight, eps, residual, out_scale)
    out = x.new_empty(x.shape) if residual is None else residual
    triton_rms_norm(out, x, weight, eps, accumulate=residual is not None, out_scale=out_scale)
    return out


def reference_rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, out_scale: Tensor | None = None
) -> Tensor:
    y = torch.rms_norm(x.float(), weight.shape, weight, eps)
    y = y if residual is None else y + residual
    return (y if out_scale is None else y * out_scale).to(x.dtype)


@custom_op("out")
def triton_rms_norm(
    out: Tensor, x: Tensor, weight: Tensor, eps: float, accumulate: bool, out_scale: Tensor | None = None
) -> None:
    num_rows, hidden_size = x.shape
    block = next_power_of_2(hidden_size)
    _rms_norm[(num_rows,)](
        out=out,
        x=x,
        weight=weight,
        out_scale=out_scale,
        eps=eps,
        x_stride=x.stride(0),
        HIDDEN_SIZE=hidden_size,
        BLOCK=block,
        ACCUMULATE=accumulate,
        num_warps=min(max(block // 1024, 4), 16),
        **pdl_options(x.device),
    )


@launchable
@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out_scale: tl.tensor,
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
    scale = 1.0 if out_scale is None else tl.load(out_scale)
    pdl_wait(PDL)
    y = tl.load(x + row * x_stride + offs, mask, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps) * norm_weight
    if ACCUMULATE:
        y += tl.load(out + row * HIDDEN_SIZE + offs, mask, 0.0).to(tl.float32)
    tl.store(out + row * HIDDEN_SIZE + offs, y * scale, mask)


def rms_norm_of_two(
    first: Tensor, second: Tensor, weights: list[Tensor], eps: float, residual: Tensor, out_scale: Tensor | None
) -> Tensor:
    """`rms_norm` of the sum of two normalized branches. `weights` are those of the first, the second and the sum."""
    if not first.is_cuda:
        total = reference_rms_norm(first, weights[0], eps) + reference_rms_norm(second, weights[1], eps)
        return reference_rms_norm(total, weights[2], eps, residual, out_scale)
    triton_rms_norm_of_two(residual, first, second, weights, eps, out_scale)
    return residual


@custom_op("out")
def triton_rms_norm_of_two(
    out: Tensor, first: Tensor, second: Tensor, weights: list[Tensor], eps: float, out_scale: Tensor | None
) -> None:
    block = next_power_of_2(out.shape[1])
    _rms_norm_of_two[(len(out),)](
        out=out,
        first=first,
        second=second,
        first_weight=weights[0],
        second_weight=weights[1],
        weight=weights[2],
        out_scale=out_scale,
        eps=eps,
        HIDDEN_SIZE=out.shape[1],
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        **pdl_options(out.device),
    )


@launchable
@triton.jit
def _rms_norm_of_two(
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    first_weight: tl.tensor,
    second_weight: tl.tensor,
    weight: tl.tensor,
    out_scale: tl.tensor,
    eps: float,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    offs = tl.arange(0, BLOCK)
    mask, offs_row = offs < HIDDEN_SIZE, tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + offs
    w1, w2 = tl.load(first_weight + offs, mask, 0.0), tl.load(second_weight + offs, mask, 0.0)
    w = tl.load(weight + offs, mask, 0.0)
    scale = 1.0 if out_scale is None else tl.load(out_scale)
    pdl_wait(PDL)
    x1, x2 = tl.load(first + offs_row, mask, 0.0).to(tl.float32), tl.load(second + offs_row, mask, 0.0).to(tl.float32)
    residual = tl.load(out + offs_row, mask, 0.0).to(tl.float32)
    y = x1 * w1 * tl.rsqrt(tl.sum(x1 * x1) / HIDDEN_SIZE + eps) + x2 * w2 * tl.rsqrt(
        tl.sum(x2 * x2) / HIDDEN_SIZE + eps
    )
    tl.store(out + offs_row, (residual + y * w * tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps)) * scale, mask)
