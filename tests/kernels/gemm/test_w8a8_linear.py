"""The W8A8 linear kernels against plain torch."""

import pytest
import torch

from aserve.kernels.gemm.quantize import reference_quantize
from aserve.kernels.gemm.w8a8_linear import reference_w8a8_linear, triton_w8a8_linear
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, INT8
from tests.kernels.checks import assert_close, poisoned, randn
from tests.tiny import DEVICE

formats = pytest.mark.parametrize("format", [INT8, FP8, BLOCK_FP8], ids=lambda format: format.name)
FORMS = {
    "plain": {"scale": 0.5},
    "norm and bias": {"norm": True, "bias": True},
    "gate and residual": {"gate": "silu", "accumulate": True, "bias": True, "scale": 0.25},
}
# The tensor cores' FP8 sums are short of float32's precision, so on a GPU results are judged as 16-bit ones.
SMALL_DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_weight(format, N, K, experts=None):
    """Scales differ by row and by block, so that a misplaced one shows."""
    scale_rows, scales_per_row = format.scale_shape([N], K)
    stack = [
        reference_quantize(randn(N, K), format.dtype, scales_per_row, run=N // scale_rows) for _ in range(experts or 1)
    ]
    codes, scales = (torch.stack(parts) if experts else parts[0] for parts in zip(*stack, strict=True))
    return codes, scales * (0.5 + torch.rand_like(scales)) * K**-0.5


def check_linear(format, dtype, M, N, K, norm=False, bias=False, gate=None, accumulate=False, scale=1.0):
    x = randn(M, (2 if gate else 1) * K + 16, dtype=dtype)[:, :-16]
    bias, norm_weight = randn(N, dtype=dtype) if bias else None, randn(K) if norm else None
    out = randn(M, N, dtype=dtype) if accumulate else poisoned(M, N, dtype=dtype)
    expected = out.float().clone()
    arguments = (x, *random_weight(format, N, K), bias, norm_weight, 0.1, gate, accumulate, scale)
    reference_w8a8_linear(expected, *arguments)
    triton_w8a8_linear(out, *arguments)
    assert_close(out, expected, dtype)


@formats
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("M", "N", "K"), [(1, 13, 336), (1, 8, 70), (5, 40, 1096), (70, 128, 160)])
def test_ragged_shapes(format, form, M, N, K):
    check_linear(format, SMALL_DTYPE, M, N, K, **FORMS[form])


@formats
def test_one_row_longer_than_a_block(format):
    check_linear(format, SMALL_DTYPE, 1, 6, 4096 + 272)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("M", [1, 4, 64, 100, 200, 601])
@pytest.mark.parametrize(
    ("N", "K", "form"),
    [(28672, 4096, {"norm": True}), (4096, 14336, {"gate": "silu", "accumulate": True}), (2112, 7168, {"bias": True})],
)
def test_true_linears(format, M, N, K, form):
    check_linear(format, torch.bfloat16, M, N, K, **form)
