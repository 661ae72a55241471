"""Compares the kernels for packed weights with plain torch, on one of a model's own matrices."""

import torch
from torch import Tensor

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
