"""Fused MoE in W8A8. The activation is fused into the kernel that quantizes the down projection's input."""

import functools

import torch
from torch import Tensor

from aserve.kernels.gemm.quantize import reference_quantize, triton_quantize
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.gemm.w8a8_linear import gemv_tiling, reference_w8a8_matmul
from aserve.kernels.gemm.w8a8_matmul import Operand, w8a8_gemv, w8a8_grouped_gemm
from aserve.kernels.launch import Chip, chip, custom_op
from aserve.kernels.moe.experts import expert_load, moe_sum, sort_by_expert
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
    """`fused_experts` where `gate_up` and `down` are each 8-bit codes and their scales."""
    out = torch.empty_like(x) if residual is None else residual
    run = triton_w8a8_experts if x.is_cuda else reference_w8a8_experts
    matrices = [*gate_up, *down]  # A custom op takes a list of tensors, but no tuples.
    run(out, x, chosen, weights, matrices, shared, activation, accumulate=residual is not None, scale=scale)
    return out


@custom_op("out")
def reference_w8a8_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    gate_up, gate_up_scales, down, down_scales = matrices

    def project(y: Tensor, codes: Tensor, scales: Tensor, input_gate: str | None) -> Tensor:
        quantized = reference_quantize(y, codes.dtype, scales.shape[-1], gate=input_gate)
        return reference_w8a8_matmul(quantized, (codes, scales)).to(x.dtype)

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(topk_ids.flatten().tolist()) - {NO_EXPERT}:
        token, slot = torch.where(topk_ids == expert)
        y = project(x[token], gate_up[expert], gate_up_scales[expert], input_gate=None)
        y = project(y, down[expert], down_scales[expert], input_gate=activation)
        total.index_add_(0, token, y * topk_weights[token, slot, None])
    out.copy_(torch.add(out, total, alpha=scale) if accumulate else total * scale)


@custom_op("out")
def triton_w8a8_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    gate_up, gate_up_scales, down, down_scales = matrices
    num_experts, hidden_size, intermediate_size = down.shape
    use_gemv = len(topk_ids) == 1 and hidden_size % 16 == 0 and intermediate_size % 16 == 0
    if not use_gemv:
        expert_pairs, expert_counts = sort_by_expert(topk_ids, num_experts)
        tiling = grouped_tiling(expert_load(topk_ids, num_experts, num_shared), chip(x.device))
    for codes, scales, input_gate in ((gate_up, gate_up_scales, None), (down, down_scales, activation)):
        _, N, K = codes.shape
        quantized = triton_quantize(x, codes.dtype, scales.shape[-1], gate=input_gate)
        x = x.new_empty((topk_ids.numel(), N))
        if use_gemv:
            w8a8_gemv(x, quantized, (codes, scales), gemv_tiling(K), topk_ids=topk_ids)
        else:
            w8a8_grouped_gemm(x, quantized, (codes, scales), expert_pairs, expert_counts, tiling)
    moe_sum(out, x, topk_weights, accumulate, scale)


@functools.cache
def grouped_tiling(load: int, device: Chip) -> Tiling:
    """The tiling of both grouped GEMMs at an `expert_load`."""
    if load <= 8:
        return Tiling(16, 64, 128, num_warps=4, num_stages=4)
    if load <= 64 or device.shared_bytes < 160 << 10:
        return Tiling(64, 128, 128, num_warps=4, num_stages=4 if device.shared_bytes >= 160 << 10 else 3)
    return Tiling(128, 128, 128, num_warps=8, num_stages=3)
