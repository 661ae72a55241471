"""The router and the expert kernels against plain torch."""

import pytest
import torch

from aserve.kernels.moe.experts import Tiling, reference_fused_experts, triton_fused_experts
from aserve.kernels.moe.routing import (
    NO_EXPERT,
    SHARED_GATE_ROWS,
    RouterWeights,
    Routing,
    reference_route,
    triton_route,
)
from tests.tiny import DEVICE

EPS = 1e-6
V2_LITE = Routing(6, False, shared=2)
R1 = Routing(8, True, 2.5, shared=1, sigmoid=True, groups=8, kept_groups=4, group_leaders=2)
SMALL = {
    "plain": (5, Routing(2, True)),
    "shared": (6, Routing(3, False, 1.5, shared=2)),
    "gated shared expert, scales and biases": (6, Routing(3, True, shared=1, shared_gate=True)),
    "groups by their best": (12, Routing(3, False, groups=3, kept_groups=2)),
    "groups by their best two": (15, Routing(4, True, 2.5, 1, True, groups=5, kept_groups=2, group_leaders=2)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    """Matrices are scaled so that their products keep unit size."""
    return (torch.randn(shape, device=DEVICE) * (shape[-1] ** -0.5 if len(shape) > 1 else 1.0)).to(dtype)


def router_inputs(tokens, hidden, experts, routing, dtype=torch.float32):
    x = torch.randn(tokens, hidden, device=DEVICE).to(dtype)
    bias = 0.3 * normal(experts) - 0.6 if routing.sigmoid else None  # Often negative, where masking with 0 would show.
    rows = torch.ones(tokens, dtype=torch.int32, device=DEVICE)
    gate = normal(experts + SHARED_GATE_ROWS * routing.shared_gate, hidden, dtype=dtype)
    weights = RouterWeights(gate, 1 + 0.2 * normal(hidden), bias)
    if routing.shared_gate:  # No model has all of these at once, but they are independent.
        weights = weights._replace(
            logit_bias=normal(experts), expert_scales=normal(experts), expert_norm_weight=normal(hidden)
        )
    return x, weights, EPS, rows


def run_router(inputs, routing):
    x, weights, *rest = inputs
    topk_ids = x.new_full((len(x), routing.shared + routing.top_k), 9999, dtype=torch.int32)
    results = (torch.empty_like(x), topk_ids, torch.empty_like(topk_ids, dtype=torch.float32))
    triton_route(*results, x, list(weights), *rest, *routing)
    return results


def check_router(tokens, hidden, experts, routing, dtype=torch.float32):
    inputs = router_inputs(tokens, hidden, experts, routing, dtype)
    normed, topk_ids, topk_weights = run_router(inputs, routing)
    wanted_normed, wanted_ids, wanted_weights = reference_route(*inputs, routing)
    torch.testing.assert_close(normed, wanted_normed)
    same = (topk_ids == wanted_ids).all(1)
    # In 16 bits a normalised value may round the other way, and that may swap two nearly equal experts.
    assert (~same).sum() <= (0 if dtype == torch.float32 else 1 + tokens // 100)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-3
    torch.testing.assert_close(topk_weights[same], wanted_weights[same], atol=tolerance, rtol=0)


def check_experts(
    tokens,
    hidden,
    intermediate,
    experts,
    routing,
    dtype=torch.float32,
    activation="silu",
    accumulate=True,
    biases=False,
):
    x, topk_ids, topk_weights = reference_route(*router_inputs(tokens, hidden, experts, routing, dtype), routing)
    total = experts + routing.shared
    gate_up, down = (
        normal(total, 2 * intermediate, hidden, dtype=dtype),
        normal(total, hidden, intermediate, dtype=dtype),
    )
    out = torch.randn_like(x)
    wanted = out.float().clone()
    rest = (routing.shared, activation, accumulate, 0.7)
    if biases:
        rest += (30 * normal(total, 2 * intermediate, dtype=dtype), normal(total, hidden, dtype=dtype))
    triton_fused_experts(out, x, topk_ids, topk_weights, gate_up, down, *rest)
    reference_fused_experts(wanted, x.float(), topk_ids, topk_weights, gate_up.float(), down.float(), *rest)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(out.float(), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("kind", SMALL)
def test_router(kind, tokens):
    check_router(tokens, 40, *SMALL[kind])


@pytest.mark.parametrize("tokens", [1, 2, 37])
@pytest.mark.parametrize("kind", ["plain", "shared"])
def test_experts(kind, tokens):
    check_experts(tokens, 72, 40, *SMALL[kind])


@pytest.mark.parametrize("tokens", [1, 3])
def test_experts_without_a_residual(tokens):
    check_experts(tokens, 32, 16, *SMALL["plain"], activation="gelu_tanh", accumulate=False)


@pytest.mark.parametrize("tokens", [1, 19])
def test_clamped_experts_with_biases(tokens):
    check_experts(tokens, 72, 40, *SMALL["plain"], activation="swigluoai", biases=True)


def test_one_token_with_rows_longer_than_a_block(monkeypatch):
    for name in ("GATE_UP_GEMV_TILING", "DOWN_GEMV_TILING"):
        monkeypatch.setattr(f"aserve.kernels.moe.experts.{name}", Tiling(1, 4, 16, num_warps=1))
    check_experts(1, 38, 21, *SMALL["shared"])


def test_more_slots_than_one_scan(monkeypatch):
    monkeypatch.setattr("aserve.kernels.moe.permute._SORT_BLOCK", 16)
    check_experts(11, 16, 16, *SMALL["shared"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", SMALL)
def test_nan_tokens_stay_in_range_and_change_no_other_token(kind):
    experts, routing = SMALL[kind]
    inputs = router_inputs(4, 32, experts, routing)
    gate_up, down = normal(experts + routing.shared, 32, 32), normal(experts + routing.shared, 32, 16)

    def run():
        normed, topk_ids, topk_weights = run_router(inputs, routing)
        out = torch.empty_like(normed)
        triton_fused_experts(out, normed, topk_ids, topk_weights, gate_up, down, routing.shared, "silu", False, 1.0)
        return out, topk_ids

    clean, _ = run()
    inputs[0][2:] = torch.nan
    inputs[-1][3] = 0  # Token 2 is a request's, and token 3 is padding.
    out, topk_ids = run()
    assert torch.equal(out[:2], clean[:2])
    assert len(set(topk_ids[2].tolist()) & set(range(experts + routing.shared))) == routing.shared + routing.top_k
    assert (topk_ids[3] == NO_EXPERT).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 256, 2000])
@pytest.mark.parametrize(
    ("hidden", "intermediate", "experts", "routing", "dtype"),
    [
        (2048, 1408, 64, V2_LITE, torch.bfloat16),
        (7168, 128, 256, R1, torch.bfloat16),
        (2048, 768, 128, Routing(8, True), torch.float16),
    ],
    ids=["deepseek-v2-lite", "a sixteenth of deepseek-r1", "qwen3-30b-a3b"],
)
def test_true_shapes(tokens, hidden, intermediate, experts, routing, dtype):
    check_router(tokens, hidden, experts, routing, dtype)
    check_experts(tokens, hidden, intermediate, experts, routing, dtype)
