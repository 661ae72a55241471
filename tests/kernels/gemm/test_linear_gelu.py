import pytest
import torch.nn.functional as F

from aserve.kernels.gemm.linear_gelu import linear_gelu
from tests.kernels.checks import DTYPES, assert_close, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 300])
def test_linear_gelu(dtype, rows):
    inputs = randn(rows, 256, dtype=dtype), randn(1024, 256, dtype=dtype, scale=0.1), randn(1024, dtype=dtype)
    assert_close(linear_gelu(*inputs), F.gelu(F.linear(*(one.double() for one in inputs))), dtype)
