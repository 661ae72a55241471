"""The W8A8 expert kernels against plain torch."""

import pytest
import torch

from aserve.kernels.gemm.w8a8_linear import triton_w8a8_linear
from aserve.kernels.moe.routing import NO_EXPERT, Routing, reference_route
from aserve.kernels.moe.w8a8_experts import reference_w8a8_experts, triton_w8a8_experts
from tests.kernels.checks import assert_close
from tests.kernels.gemm.test_w8a8_linear import SMALL_DTYPE, formats, random_weight
from tests.kernels.moe.test_experts import R1, V2_LITE, router_inputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def expert_inputs(format, dtype, tokens, hidden, intermediate, experts, routing):
    x, topk_ids, topk_weights = reference_route(*router_inputs(tokens, hidden, experts, routing, dtype), routing)
    total = experts + routing.shared
    matrices = [
        *random_weight(format, 2 * intermediate, hidden, total),
        *random_weight(format, hidden, intermediate, total),
    ]
    return x, topk_ids, topk_weights, matrices, routing.shared, "silu", True, 0.7


def check_experts(*shape):
    inputs = expert_inputs(*shape)
    out = torch.randn_like(inputs[0])
    expected = out.float().clone()
    reference_w8a8_experts(expected, *inputs)
    triton_w8a8_experts(out, *inputs)
    if out.dtype == torch.float32:
        assert_close(out, expected, out.dtype)
        return
    # A gated row whose peak rounds the other way in 16 bits gets other codes, and FP8's are up to 12% apart.
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.mean() < 0.015
    assert errors.max() < 0.04


@formats
@pytest.mark.parametrize(("tokens", "intermediate"), [(1, 144), (1, 40), (7, 128), (21, 136)])
def test_experts(format, tokens, intermediate):
    check_experts(format, SMALL_DTYPE, tokens, 144, intermediate, 4, Routing(2, False, 1.5, shared=1))


@formats
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_padding_changes_no_other_row(format):
    x, topk_ids, topk_weights, matrices, *rest = expert_inputs(format, SMALL_DTYPE, 4, 144, 16, 3, Routing(2, True))

    def run():
        mixed, projected = torch.zeros_like(x), x.new_empty((4, 32))
        triton_w8a8_experts(mixed, x, topk_ids, topk_weights, matrices, *rest)
        triton_w8a8_linear(projected, x, matrices[0][0], matrices[1][0], None, None, 0.0, None, False, 1.0)
        return torch.cat([mixed, projected], 1)[:2]

    clean = run()
    x[2:], topk_ids[3] = torch.nan, NO_EXPERT
    assert torch.equal(run(), clean)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [1, 8, 256, 1100])
@pytest.mark.parametrize("shape", [(2048, 1408, 64, V2_LITE), (7168, 128, 256, R1)], ids=["v2-lite", "r1's sixteenth"])
def test_true_experts(format, tokens, shape):
    check_experts(format, torch.bfloat16, tokens, *shape)
