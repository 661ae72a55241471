"""The MXFP4 expert kernel against plain torch over transformers' reading of the stored bytes."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from aserve.kernels.moe.experts import reference_fused_experts
from aserve.kernels.moe.mxfp4 import pack, triton_mxfp4_experts, unpack
from aserve.layers.quant.mxfp4 import MXFP4
from tests.kernels.checks import DTYPES, assert_close, randn
from tests.tiny import DEVICE


def random_matrix(experts, N, K):
    """Its codes and scales, and the floats that they stand for."""
    blocks = torch.randint(256, (experts, N, K // 32, 16), dtype=torch.uint8, device=DEVICE)
    exponents = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8, device=DEVICE)
    matrix = MXFP4.allocate(lambda *shape, dtype: torch.empty(shape, dtype=dtype, device=DEVICE), [N], K, experts)
    pack(*matrix, blocks, exponents)
    return matrix, convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32).mT.to(DEVICE)


def check(dtype, tokens, hidden, intermediate, experts):
    torch.manual_seed(0)
    gate_up, gate_up_floats = random_matrix(experts, 2 * intermediate, hidden)
    down, down_floats = random_matrix(experts, hidden, intermediate)
    topk_weights, topk_ids = randn(tokens, experts).softmax(1).topk(3)
    x, out = randn(tokens, hidden, dtype=dtype, scale=20 * hidden**-0.5), randn(tokens, hidden, dtype=dtype)
    biases, expected = [randn(experts, size, dtype=dtype) for size in (2 * intermediate, hidden)], out.float().clone()
    rest, routed = ("swigluoai", True, 0.7, *biases), (topk_ids.int(), topk_weights)
    triton_mxfp4_experts(out, x, *routed, [*gate_up, *down], *rest)
    reference_fused_experts(expected, x.float(), *routed, gate_up_floats, down_floats, 0, *rest)
    assert_close(out, expected, dtype)


def test_packing_and_quantizing_lose_nothing():
    matrix, floats = random_matrix(5, 6, 160)
    assert torch.equal(unpack(*matrix, 160), floats)
    MXFP4.quantize(matrix, -floats)
    assert torch.equal(unpack(*matrix, 160), -floats)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 25])
def test_ragged_shapes(dtype, tokens):
    check(dtype, tokens, 160, 32, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 24, 100, 1000])
def test_true_shapes(tokens):
    check(torch.bfloat16, tokens, 2880, 2880, 6)
