import pytest
import torch

from aserve.kernels.activation import reference_gate
from aserve.kernels.gemm.gated_hopper import hopper_gated_linear
from aserve.kernels.gemm.linear import reference_fused_linear, triton_fused_linear
from tests.kernels.checks import assert_close, poisoned, randn

FORMS = {
    "plain": {"scale": 0.5},
    "norm and bias": {"norm": True, "bias": True},
    "gated": {"norm": True, "bias": True, "activation": "silu"},
    "residual": {"accumulate": True, "bias": True, "scale": 0.25},
}


def check(dtype, M, N, K, norm=False, bias=False, activation=None, accumulate=False, scale=1.0, wide=False):
    weight_rows = 2 * N if activation else N
    x, weight = randn(M, K, dtype=dtype), randn(weight_rows, K, dtype=dtype, scale=K**-0.5)
    bias = randn(weight_rows, dtype=dtype) if bias else None
    norm_weight = randn(K) if norm else None
    out = randn(M, N, dtype=dtype) if accumulate else poisoned(M, N, dtype=torch.float32 if wide else dtype)
    wide_bias, residual = None if bias is None else bias.float(), out.float() if accumulate else None
    expected = reference_fused_linear(
        x.float(), weight.float(), wide_bias, norm_weight, 0.1, activation, residual, scale
    )
    triton_fused_linear(out, x, weight, bias, norm_weight, 0.1, activation, accumulate, scale)
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "M"),
    [(torch.float32, 1), (torch.float32, 5), (torch.float16, 1), (torch.float16, 19)],
)
def test_ragged_shapes(form, dtype, M):
    check(dtype, M, 37, 1096, **FORMS[form])


@pytest.mark.gpu
@pytest.mark.parametrize("M", [1, 3, 4, 24, 64, 100, 300])
@pytest.mark.parametrize(
    ("N", "K", "form"),
    [
        (6144, 4096, {"norm": True}),
        (14336, 4096, {"norm": True, "activation": "silu"}),
        (4096, 14336, {"accumulate": True}),
        (4096, 1024, {"norm": True}),
        (3072, 1024, {"norm": True, "activation": "gelu_tanh"}),
        (1024, 3072, {"accumulate": True}),
        (9216, 2304, {"norm": True, "activation": "gelu_tanh"}),
        (2816, 2112, {"accumulate": True}),
        (73448, 2560, {"norm": True, "wide": True, "scale": 0.1}),
    ],
)
def test_true_shapes(M, N, K, form):
    check(torch.bfloat16, M, N, K, **form)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("M", "N", "K", "form"),
    [
        (4000, 14336, 4096, {"activation": "silu"}),
        (2177, 2120, 1096, {"activation": "gelu_tanh"}),
        (1024, 64, 32, {"activation": "silu"}),
        (1100, 516, 256, {"activation": "silu"}),
        (1100, 512, 260, {"activation": "silu"}),
        (1100, 512, 256, {"activation": "silu", "bias": True}),
    ],
    ids=["llama", "ragged", "within one tile", "unaligned outputs", "unaligned inputs", "bias"],
)
def test_a_long_prompts_gate(dtype, M, N, K, form):
    check(dtype, M, N, K, norm=True, **form)


def test_hoppers_gated_kernel_visits_every_tile_of_a_ragged_product():
    """The rows fill one group of tiles and begin another."""
    M, N, K, dtype = 2177, 136, 72, torch.float16
    x, weight, out = randn(M, K, dtype=dtype), randn(2 * N, K, dtype=dtype, scale=K**-0.5), poisoned(M, N, dtype=dtype)
    hopper_gated_linear(out, x, weight, "silu")
    assert_close(out, reference_gate(x.float() @ weight.float().T, "silu"), dtype)
