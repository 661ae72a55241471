import pytest

from aserve.kernels.norm import reference_rms_norm, triton_rms_norm
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "accumulate"), [(64, False), (2304, True)])
def test_rms_norm(dtype, width, accumulate):
    x, norm_weight = randn(5, width + 16, dtype=dtype)[:, :width], randn(width)
    out = randn(5, width, dtype=dtype) if accumulate else poisoned(5, width, dtype=dtype)
    expected = reference_rms_norm(x.float(), norm_weight, 0.1, out.float() if accumulate else None)
    triton_rms_norm(out, x, norm_weight, 0.1, accumulate)
    assert_close(out, expected, dtype)
