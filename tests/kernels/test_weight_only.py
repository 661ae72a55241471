"""The kernels for packed weights against plain torch over the values that the stored tensors stand for."""

from types import SimpleNamespace

import pytest
import torch

from aserve.checkpoint.quantization import find_quantization
from aserve.kernels.gemm.linear import reference_fused_linear
from aserve.kernels.moe.experts import reference_fused_experts
from aserve.kernels.weight_only.experts import triton_weight_only_experts
from aserve.kernels.weight_only.layout import PackedWeight, unpack
from aserve.kernels.weight_only.linear import MAX_FUSED_ROWS, triton_weight_only_linear
from aserve.kernels.weight_only.selfcheck import experts_error, linear_error
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import select_experts, split_outputs
from aserve.layers.weights import Source
from tests.kernels.checks import assert_close, randn
from tests.models.packed import PACKED
from tests.tiny import DEVICE

KINDS = ["w4a16", "awq", "w4a16 asymmetric", "gptq act-order", "gptq 8-bit", "w8a16", "modelopt nvfp4"]


def random_matrix(kind, sizes, K, experts=()):
    """Its code type, its tensors and its floats. Each projection has its own scales and order."""
    format = find_quantization(SimpleNamespace(quantization_config=PACKED[kind].config), None, ()).format_for(
        "w.weight"
    )
    matrix = format.allocate(lambda *shape, dtype: torch.empty(shape, dtype=dtype, device=DEVICE), sizes, K, *experts)
    floats = []
    for own in [select_experts(matrix, index) for index in range(*experts)] if experts else [matrix]:
        for size, part in zip(sizes, split_outputs(own, sizes), strict=True):
            tensors, values = PACKED[kind].write((torch.randn(size, K) + 0.3) * (1 + len(floats) % 2) * K**-0.5)
            sources = format.sources(tensors, Source("weight", (size, K), torch.float32))
            format.copy(part, Shard.of(size), [tensors[source.name] for source in sources])
            floats.append(values)
    return format.code_type, list(matrix), torch.cat(floats).view(*experts, sum(sizes), K).to(DEVICE)


def check_linear(kind, dtype, rows, N, K):
    torch.manual_seed(0)
    code_type, matrix, floats = random_matrix(kind, [N, N], K)
    torch.testing.assert_close(unpack(PackedWeight.of(code_type, matrix), K), floats)
    bias, norm_weight = randn(2 * N, dtype=dtype), 1 + randn(K, scale=0.2)
    for M in rows:
        x = randn(M, K, dtype=dtype)
        gated, residual = x.new_empty((M, N)), randn(M, 2 * N, dtype=dtype)
        triton_weight_only_linear(gated, x, matrix, code_type, bias, norm_weight, 1e-6, "silu", False, 1.0)
        expected = reference_fused_linear(x.float(), floats, bias.float(), norm_weight, 1e-6, "silu", None, 1.0)
        assert_close(gated, expected, dtype)
        expected = reference_fused_linear(x.float(), floats, bias.float(), None, 0.0, None, residual.float(), 0.7)
        triton_weight_only_linear(residual, x, matrix, code_type, bias, None, 0.0, None, True, 0.7)
        assert_close(residual, expected, dtype)


def check_experts(kind, dtype, rows, hidden, intermediate, activation="silu"):
    torch.manual_seed(0)
    code_type, gate_up, gate_up_floats = random_matrix(
        kind, [intermediate] * (1 + (activation != "relu2")), hidden, [3]
    )
    _, down, down_floats = random_matrix(kind, [hidden], intermediate, [3])
    for tokens in rows:
        topk_weights, topk_ids = randn(tokens, 3).softmax(1).topk(2)
        x, out = randn(tokens, hidden, dtype=dtype), randn(tokens, hidden, dtype=dtype)
        expected, routed, rest = out.float().clone(), (topk_ids.int(), topk_weights), (0, activation, True, 0.7)
        triton_weight_only_experts(out, x, *routed, [*gate_up, *down], code_type, *rest)
        reference_fused_experts(expected, x.float(), *routed, gate_up_floats, down_floats, *rest)
        assert_close(out, expected, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_ragged_shapes(kind):
    check_linear(kind, torch.float32, [1, 5, MAX_FUSED_ROWS + 1][: 2 + (kind in KINDS[2:])], 16, 176)


def test_split_k():
    check_linear("w4a16", torch.float32, [1, 2], 8, 4224)


def test_runs_too_short_for_a_tile():
    check_linear("gptq act-order", torch.float32, [1], 8, 128)


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("awq", "silu"), ("w8a16", "relu2"), ("gptq act-order", "silu"), ("modelopt nvfp4", "silu")],
)
def test_experts(kind, activation):
    check_experts(kind, torch.float32, [1, 9], 144, 48, activation)


def test_the_self_check_sees_a_wrong_kernel(monkeypatch):
    code_type, matrix, _ = random_matrix("awq", [16], 32)
    assert linear_error(matrix, code_type, 32, torch.float32) < 1e-5
    monkeypatch.setattr("aserve.kernels.weight_only.linear.widen", lambda out, weight: out.zero_())
    assert linear_error(matrix, code_type, 32, torch.float32) == 1


@pytest.mark.parametrize("kind", ["awq", "gptq act-order", "modelopt nvfp4"])
def test_the_experts_self_check_sees_a_wrong_kernel(monkeypatch, kind):
    code_type, down, _ = random_matrix(kind, [32], 144, [3])
    assert experts_error(down, code_type, 144, torch.float32) < 1e-5
    monkeypatch.setattr("aserve.kernels.weight_only.selfcheck.grouped_gemm", lambda out, *rest: out.zero_())
    assert experts_error(down, code_type, 144, torch.float32) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_true_widths(kind, dtype):
    check_linear(kind, dtype, [1, 24, 200, 1000], 256, 4096)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "K"), [("w4a16", 9344), ("awq", 176), ("gptq 8-bit", 1152)])
def test_one_row_with_ragged_blocks(kind, K, dtype):
    check_linear(kind, dtype, [1], 24, K)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["w4a16", "gptq act-order", "modelopt nvfp4"])
def test_experts_at_true_widths(kind):
    check_experts(kind, torch.bfloat16, [1, 8, 500], 2048, 768)
