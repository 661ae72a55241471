"""A mixture of experts with 8-bit weights. Each expert's gated row is quantized on its own, by the gate's kernel."""

import functools

import torch
from torch import Tensor

from aserve.kernels.gemm.quantize import reference_quantize, triton_quantize
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.gemm.w8a8_linear import reference_multiply, row_tiling
from aserve.kernels.gemm.w8a8_matmul import Operand, multiply_groups, multiply_row
from aserve.kernels.launch import Chip, chip, custom_op, next_power_of_2
from aserve.kernels.moe.experts import list_members, sum_slots
from aserve.kernels.moe.routing import NO_EXPERT


def w8a8_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Operand,
    down: Operand,
    shared: int,
    activation: str,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """As `fused_experts`."""
    out = torch.empty_like(x) if residual is None else residual
    mix = triton_w8a8_experts if x.is_cuda else reference_w8a8_experts
    mix(out, x, chosen, weights, [*gate_up, *down], shared, activation, residual is not None, scale)
    return out


@custom_op("out")
def reference_w8a8_experts(
    out: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(chosen.flatten().tolist()) - {NO_EXPERT}:
        token, slot = torch.where(chosen == expert)
        y = x[token]
        for (codes, scales), gate in ((matrices[:2], None), (matrices[2:], activation)):
            quantized = reference_quantize(y, codes.dtype, scales.shape[-1], gate=gate)
            y = reference_multiply(quantized, (codes[expert], scales[expert])).to(x.dtype)
        total.index_add_(0, token, y * weights[token, slot, None])
    out.copy_(torch.add(out, total, alpha=scale) if accumulate else total * scale)


@custom_op("out")
def triton_w8a8_experts(
    out: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    (tokens, slots), (experts, hidden, width) = chosen.shape, matrices[2].shape
    groups = None if tokens == 1 and hidden % 16 == width % 16 == 0 else list_members(chosen, experts)
    load = next_power_of_2(tokens * (slots - shared) // (experts - shared) + 1)
    for (codes, scales), gate in ((matrices[:2], None), (matrices[2:], activation)):
        quantized = triton_quantize(x, codes.dtype, scales.shape[-1], gate=gate)
        x = x.new_empty((tokens * slots, codes.shape[1]))
        if groups is None:
            multiply_row(x, quantized, (codes, scales), None, False, 1.0, row_tiling(codes.shape[2]), chosen)
        else:
            multiply_groups(x, quantized, (codes, scales), *groups, group_tiling(load, chip(x.device)))
    sum_slots(out, x, weights, accumulate, scale)


@functools.cache
def group_tiling(load: int, device: Chip) -> Tiling:
    """When the average expert has fewer than `load` tokens."""
    if load <= 8:
        return Tiling(16, 64, 128, warps=4, stages=4)
    if load <= 64 or device.shared_bytes < 160 << 10:
        return Tiling(64, 128, 128, warps=4, stages=4 if device.shared_bytes >= 160 << 10 else 3)
    return Tiling(128, 128, 128, warps=8, stages=3)
