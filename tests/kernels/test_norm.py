import pytest

from aserve.kernels.norm import reference_rms_norm, triton_rms_norm, triton_rms_norm_of_two
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden_size", "accumulate"), [(64, False), (2304, True)])
def test_rms_norm(dtype, hidden_size, accumulate):
    x, norm_weight = randn(5, hidden_size + 16, dtype=dtype)[:, :hidden_size], randn(hidden_size)
    out = randn(5, hidden_size, dtype=dtype) if accumulate else poisoned(5, hidden_size, dtype=dtype)
    expected = reference_rms_norm(x.float(), norm_weight, 0.1, out.float() if accumulate else None)
    triton_rms_norm(out, x, norm_weight, 0.1, accumulate)
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_and_two_branches_onto_a_scaled_residual(dtype):
    first, second, residual = (randn(3, 1100, dtype=dtype) for _ in range(3))
    weights, scale = [randn(1100) for _ in range(3)], randn(1)
    one, two = residual.clone(), residual.clone()
    triton_rms_norm(one, first, weights[0], 0.1, True, scale)
    triton_rms_norm_of_two(two, first, second, weights, 0.1, scale)
    normed = [reference_rms_norm(x.float(), weight, 0.1) for x, weight in zip((first, second), weights, strict=False)]
    assert_close(one, (residual + normed[0]) * scale, dtype)
    assert_close(two, (residual + reference_rms_norm(sum(normed), weights[2], 0.1)) * scale, dtype)
