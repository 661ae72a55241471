import pytest

from aserve.kernels.norm import reference_rms_norm, triton_rms_norm
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden_size", "accumulate"), [(64, False), (2304, True)])
def test_rms_norm(dtype, hidden_size, accumulate):
    x, norm_weight = randn(5, hidden_size + 16, dtype=dtype)[:, :hidden_size], randn(hidden_size)
    out = randn(5, hidden_size, dtype=dtype) if accumulate else poisoned(5, hidden_size, dtype=dtype)
    expected = reference_rms_norm(x.float(), norm_weight, 0.1, out.float() if accumulate else None)
    triton_rms_norm(out, x, norm_weight, 0.1, accumulate)
    assert_close(out, expected, dtype)
