"""Fused MoE in W8A8. The activation is fused into the kernel that quantizes the down projection's input."""

import functools

from torch import Tensor

from aserve.kernels.gemm.quantize import reference_quantize, triton_quantize
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.gemm.w8a8_linear import gemv_tiling, reference_w8a8_matmul
from aserve.kernels.gemm.w8a8_matmul import w8a8_gemv, w8a8_grouped_gemm
from aserve.kernels.launch import Chip, chip, custom_op
from aserve.kernels.moe.permute import expert_load, moe_sum, sort_by_expert
from aserve.kernels.moe.reference import mix_experts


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
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    def project(y: Tensor, expert: int, index: int) -> Tensor:
        codes, scales = (tensor[expert] for tensor in matrices[2 * index : 2 * index + 2])
        quantized = reference_quantize(y, codes.dtype, scales.shape[-1], gate=activation if index else None)
        return reference_w8a8_matmul(quantized, (codes, scales)).to(x.dtype)

    mix_experts(out, x, topk_ids, topk_weights, project, (gate_up_bias, down_bias), None, accumulate, scale)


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
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """`matrices` are the codes and scales of gate_up, then those of down. A custom op takes no tuples."""
    gate_up, gate_up_scales, down, down_scales = matrices
    num_experts, hidden_size, intermediate_size = down.shape
    use_gemv = len(topk_ids) == 1 and hidden_size % 16 == 0 and intermediate_size % 16 == 0
    if not use_gemv:
        expert_pairs, expert_counts = sort_by_expert(topk_ids, num_experts)
        tiling = grouped_tiling(expert_load(topk_ids, num_experts, num_shared), chip(x.device))
    projections = (gate_up, gate_up_scales, gate_up_bias, None), (down, down_scales, down_bias, activation)
    for codes, scales, bias, input_gate in projections:
        _, N, K = codes.shape
        quantized = triton_quantize(x, codes.dtype, scales.shape[-1], gate=input_gate)
        x = x.new_empty((topk_ids.numel(), N))
        if use_gemv:
            w8a8_gemv(x, quantized, (codes, scales), gemv_tiling(K), topk_ids=topk_ids)
        else:
            w8a8_grouped_gemm(x, quantized, (codes, scales), expert_pairs, expert_counts, tiling)
        if bias is not None:
            x += bias[topk_ids.flatten()]
    moe_sum(out, x, topk_weights, accumulate, scale)


@functools.cache
def grouped_tiling(load: int, device: Chip) -> Tiling:
    """The tiling of both grouped GEMMs at an `expert_load`."""
    if load <= 8:
        return Tiling(16, 64, 128, num_warps=4, num_stages=4)
    if load <= 64 or device.shared_bytes < 160 << 10:
        return Tiling(64, 128, 128, num_warps=4, num_stages=4 if device.shared_bytes >= 160 << 10 else 3)
    return Tiling(128, 128, 128, num_warps=8, num_stages=3)
