"""A projection with 8-bit weights: one kernel normalises or gates the rows and quantizes them, the next multiplies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation import reference_gate, triton_gate
from aserve.kernels.gemm.quantize import as_float, dequantize, reference_quantize, triton_quantize
from aserve.kernels.gemm.tiling import Tiling, one_wave
from aserve.kernels.gemm.w8a8_matmul import Operand, multiply_row, multiply_rows
from aserve.kernels.launch import chip, custom_op, next_power_of_2

_FEW_ROWS = 256  # Up to here a product is bound by reading the weights.


def w8a8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    input_gate: str | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """As `fused_linear`. `input_gate` is the activation of the projection before, which costs less here than there."""
    run = triton_w8a8_linear if x.is_cuda else reference_w8a8_linear
    if activation is None:
        out = x.new_empty((x.shape[0], weight.shape[0])) if residual is None else residual
        run(out, x, weight, scales, bias, norm_weight, eps, input_gate, residual is not None, scale)
        return out
    both = w8a8_linear(x, weight, scales, bias, norm_weight=norm_weight, eps=eps, input_gate=input_gate)
    if x.is_cuda:
        triton_gate(y := x.new_empty((x.shape[0], weight.shape[0] // 2)), both, activation)
    else:
        y = reference_gate(both, activation)
    if residual is not None:
        return residual.add_(y, alpha=scale)
    return y if scale == 1.0 else y * scale


def reference_multiply(x: Operand, weight: Operand) -> Tensor:
    if weight[1].shape == (len(weight[0]), 1):  # Scaling the result spares a pass over the weights.
        return F.linear(as_float(x[0]), as_float(weight[0])).mul_(x[1]).mul_(weight[1].T)
    return F.linear(dequantize(*x), dequantize(*weight))


@custom_op("out")
def reference_w8a8_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    input_gate: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    y = reference_multiply(
        reference_quantize(x, weight.dtype, scales.shape[1], norm_weight, eps, input_gate), (weight, scales)
    )
    if bias is not None:
        y += bias
    out.copy_(torch.add(out, y, alpha=scale) if accumulate else y * scale)


@custom_op("out")
def triton_w8a8_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    input_gate: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    quantized = triton_quantize(x, weight.dtype, scales.shape[1], norm_weight, eps, input_gate)
    multiply(out, quantized, (weight, scales), bias, accumulate, scale, choose_tiling(out, (weight, scales)))


def multiply(
    out: Tensor, x: Operand, weight: Operand, bias: Tensor | None, accumulate: bool, scale: float, tiling: Tiling | None
) -> None:
    if tiling is not None:
        (multiply_row if tiling.rows == 1 else multiply_rows)(out, x, weight, bias, accumulate, scale, tiling)
        return
    y = torch.empty_like(out) if accumulate else out
    torch._scaled_mm(x[0], weight[0].T, x[1], weight[1].view(1, -1), bias, None, out.dtype, use_fast_accum=True, out=y)
    if accumulate:
        out.add_(y, alpha=scale)
    elif scale != 1.0:
        out.mul_(scale)


def row_tiling(depth: int) -> Tiling:
    """Each thread loads 16 bytes from each of four rows."""
    if depth > 8192:
        return Tiling(1, 4, 2048, warps=4, stages=2)
    block = min(next_power_of_2(depth), 4096)
    return Tiling(1, max(4, 2048 // block), block, warps=max(block // 512, 1))


def choose_tiling(out: Tensor, weight: Operand) -> Tiling | None:
    """None where torch is faster."""
    (width, depth), device = weight[0].shape, chip(out.device)
    if len(out) == 1 and depth % 16 == 0:
        return row_tiling(depth)
    rows = max(next_power_of_2(len(out)), 32)  # Few sizes, so that warming up meets every variant.
    if device.capability != 90:
        stages = 3 if device.shared_bytes >= 160 << 10 else 2
        tiling = Tiling(rows, 64, 128, warps=4, stages=4) if rows <= 64 else Tiling(128, 128, 128, 8, stages)
        return tiling.filling(rows, width, depth, device) if rows <= _FEW_ROWS else tiling
    if rows <= 64:
        alone = Tiling(rows, 64, 256, warps=4, stages=6)
        if alone.programs(rows, width) <= device.num_sms:
            return alone.filling(rows, width, depth, device)
        return Tiling(32, 64, 128, warps=4, stages=4) if rows == 32 else alone._replace(stages=3)
    if rows <= _FEW_ROWS and (fitting := one_wave(rows, width, depth, 1, device)):
        return fitting
    grouped, aligned = weight[1].shape != (width, 1), width % 16 == depth % 16 == 0
    if weight[0].dtype != torch.int8 and not grouped and aligned and out.dtype == torch.bfloat16:
        return None
    large = Tiling(256, 128, 128, warps=8, stages=4)  # It leaves no registers for a second set of sums, for groups.
    is_worthwhile = rows >= large.rows and 2 * large.programs(rows, width) > device.num_sms
    return large if is_worthwhile and not grouped else Tiling(128, 128, 128, warps=8, stages=3)
