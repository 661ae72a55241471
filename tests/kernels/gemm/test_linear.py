import pytest
import torch

from aserve.kernels.gemm.linear import reference_fused_linear, triton_fused_linear
from tests.kernels.checks import assert_close, poisoned, randn

FORMS = {
    "plain": {"scale": 0.5},
    "norm and bias": {"norm": True, "bias": True},
    "gated": {"norm": True, "bias": True, "activation": "silu"},
    "residual": {"accumulate": True, "bias": True, "scale": 0.25},
}


def check(dtype, rows, width, depth, norm=False, bias=False, activation=None, accumulate=False, scale=1.0, wide=False):
    outputs = 2 * width if activation else width
    x, weight = randn(rows, depth, dtype=dtype), randn(outputs, depth, dtype=dtype, scale=depth**-0.5)
    bias = randn(outputs, dtype=dtype) if bias else None
    norm_weight = randn(depth) if norm else None
    out = (
        randn(rows, width, dtype=dtype) if accumulate else poisoned(rows, width, dtype=torch.float32 if wide else dtype)
    )
    wide_bias, residual = None if bias is None else bias.float(), out.float() if accumulate else None
    expected = reference_fused_linear(
        x.float(), weight.float(), wide_bias, norm_weight, 0.1, activation, residual, scale
    )
    triton_fused_linear(out, x, weight, bias, norm_weight, 0.1, activation, accumulate, scale)
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "rows"),
    [(torch.float32, 1), (torch.float32, 5), (torch.float16, 1), (torch.float16, 19)],
)
def test_ragged_shapes(form, dtype, rows):
    check(dtype, rows, 37, 1096, **FORMS[form])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3, 4, 24, 64, 100, 300])
@pytest.mark.parametrize(
    ("width", "depth", "form"),
    [
        (6144, 4096, {"norm": True}),
        (14336, 4096, {"norm": True, "activation": "silu"}),
        (4096, 14336, {"accumulate": True}),
        (4096, 1024, {"norm": True}),
        (3072, 1024, {"norm": True, "activation": "gelu_tanh"}),
        (1024, 3072, {"accumulate": True}),
        (73448, 2560, {"norm": True, "wide": True, "scale": 0.1}),
    ],
)
def test_true_shapes(rows, width, depth, form):
    check(torch.bfloat16, rows, width, depth, **form)
