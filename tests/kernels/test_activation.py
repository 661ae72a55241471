import pytest

from aserve.kernels.activation import reference_gate, triton_gate
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid", "swigluoai"])
def test_gate(dtype, activation):
    x, out = randn(3, 2 * 1100, dtype=dtype, scale=3), poisoned(3, 1100, dtype=dtype)
    triton_gate(out, x, activation)
    assert_close(out, reference_gate(x.float(), activation), dtype)
