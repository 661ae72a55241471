import pytest
import torch.nn.functional as F

from aserve.kernels.layer_norm import triton_layer_norm
from tests.kernels.checks import DTYPES, assert_close, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("size", "has_bias", "has_residual"), [(1024, True, True), (312, True, False), (768, False, True)]
)
def test_layer_norm(dtype, size, has_bias, has_residual):
    x, weight = randn(5, size, dtype=dtype) + 3, randn(size, dtype=dtype)
    bias = randn(size, dtype=dtype) if has_bias else None
    residual = randn(5, size, dtype=dtype) if has_residual else None
    total = x.double() + (residual if has_residual else 0)
    expected = F.layer_norm(total, [size], weight.double(), bias.double() if has_bias else None, 0.1)
    assert_close(triton_layer_norm(x, weight, bias, 0.1, residual), expected, dtype)
