"""Experts whose activation, squared ReLU, has no gate."""

import pytest
import torch

from aserve.kernels.gemm.quantize import dequantize, reference_quantize, triton_quantize
from aserve.kernels.moe.experts import triton_fused_experts
from tests.tiny import DEVICE


@pytest.mark.parametrize(
    ("tokens", "hidden_size", "size", "dtype", "tolerance"),
    [
        *((tokens, 24, 10, torch.float32, 1e-5) for tokens in (1, 5)),
        *(pytest.param(tokens, 2688, 1856, torch.bfloat16, 0.01, marks=pytest.mark.gpu) for tokens in (1, 5, 60, 700)),
    ],
)
def test_experts(tokens, hidden_size, size, dtype, tolerance):
    shapes = (tokens, hidden_size), (4, size, hidden_size), (4, hidden_size, size)
    x, up, down = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)
    chosen = torch.rand(tokens, 3, device=DEVICE).topk(2).indices
    topk_ids = torch.cat([torch.full_like(chosen[:, :1], 3), chosen], dim=1)  # The last expert is a shared one.
    topk_weights, out = torch.rand(tokens, 3, device=DEVICE), torch.empty_like(x)
    triton_fused_experts(out, x, topk_ids.int(), topk_weights, up, down, 1, "relu2", False, 1.0)

    by_expert = (x.float() @ up.float().mT).relu().square() @ down.float().mT
    expected = (by_expert[topk_ids, torch.arange(tokens, device=DEVICE)[:, None]] * topk_weights[..., None]).sum(1)
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("quantize", [triton_quantize, reference_quantize])
def test_the_activation_before_an_8_bit_product(quantize):
    x = torch.randn(3, 200, device=DEVICE)
    codes, scales = quantize(x, torch.int8, 1, gate="relu2")
    assert ((dequantize(codes, scales) - x.relu().square()).abs() <= 0.501 * scales).all()
