"""Compares the kernels for packed weights with plain torch, on one of a model's own matrices."""

import torch
from torch import Tensor

from aserve.kernels.launch import chip
from aserve.kernels.moe.permute import expert_load, sort_by_expert
from aserve.kernels.weight_only.experts import expert_tilings, grouped_gemm
from aserve.kernels.weight_only.layout import PackedWeight, unpack
from aserve.kernels.weight_only.linear import MAX_FUSED_ROWS, triton_weight_only_linear


def linear_error(matrix: list[Tensor], code_type: str, in_features: int, dtype: torch.dtype) -> float:
    """The largest relative error of the GEMV, the GEMM and the widened product."""
    weight, device, errors = PackedWeight.of(code_type, matrix), matrix[0].device, []
    floats, random = unpack(weight, in_features), torch.Generator(device).manual_seed(0)
    for tokens in (1, 20, MAX_FUSED_ROWS + 1):
        x = torch.randn((tokens, in_features), generator=random, device=device).to(dtype)
        ours, theirs = x.new_empty((tokens, weight.num_rows)), x.float() @ floats.T
        triton_weight_only_linear(ours, x, matrix, code_type, None, None, 0.0, None, accumulate=False, scale=1.0)
        errors.append((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()


def experts_error(down: list[Tensor], code_type: str, in_features: int, dtype: torch.dtype) -> float:
    """The same for the grouped GEMM, with one token and with many, which all take the last expert.

    One product is compared, because small dummy weights would underflow float16 in a whole MLP.
    """
    weight, device, errors = PackedWeight.of(code_type, down), down[0].device, []
    floats = unpack(PackedWeight.of(code_type, [tensor[-1] for tensor in down]), in_features)
    random, num_experts = torch.Generator(device).manual_seed(0), len(weight.codes)
    for tokens in (1, 20):
        x = torch.randn((tokens, in_features), generator=random, device=device).to(dtype)
        topk_ids = torch.full((tokens, 1), num_experts - 1, dtype=torch.int32, device=device)
        _, tiling = expert_tilings(tokens == 1, expert_load(topk_ids, num_experts, 0), dtype.itemsize, chip(device))
        by_expert = sort_by_expert(topk_ids, num_experts) if tokens > 1 else None
        ours, theirs = x.new_empty((tokens, weight.num_rows)), x.float() @ floats.T
        grouped_gemm(ours, x, weight, None, topk_ids, by_expert, tiling, None)
        errors.append((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()
