"""The 8-bit kernels against plain torch."""

import pytest
import torch

from aserve.kernels.gemm.quantize import LARGEST_CODE, dequantize, reference_quantize, triton_quantize
from aserve.kernels.gemm.w8a8_linear import reference_w8a8_linear, triton_w8a8_linear
from aserve.kernels.moe.routing import NO_EXPERT, Routing, reference_route
from aserve.kernels.moe.w8a8_experts import reference_w8a8_experts, triton_w8a8_experts
from aserve.layers.quant.formats import BLOCK_FP8, FP8, INT8
from tests.kernels.checks import assert_close, poisoned, randn
from tests.kernels.test_experts import R1, V2_LITE, router_inputs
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


def random_weight(format, width, depth, experts=None):
    """Scales differ by row and by group, so that a misplaced one shows."""
    runs, groups = format.scale_shape([width], depth)
    stack = [
        reference_quantize(randn(width, depth), format.dtype, groups, run=width // runs) for _ in range(experts or 1)
    ]
    codes, scales = (torch.stack(parts) if experts else parts[0] for parts in zip(*stack, strict=True))
    return codes, scales * (0.5 + torch.rand_like(scales)) * depth**-0.5


def check_linear(format, dtype, rows, width, depth, norm=False, bias=False, gate=None, accumulate=False, scale=1.0):
    x = randn(rows, (2 if gate else 1) * depth + 16, dtype=dtype)[:, :-16]
    bias, norm_weight = randn(width, dtype=dtype) if bias else None, randn(depth) if norm else None
    out = randn(rows, width, dtype=dtype) if accumulate else poisoned(rows, width, dtype=dtype)
    expected = out.float().clone()
    arguments = (x, *random_weight(format, width, depth), bias, norm_weight, 0.1, gate, accumulate, scale)
    reference_w8a8_linear(expected, *arguments)
    triton_w8a8_linear(out, *arguments)
    assert_close(out, expected, dtype)


def expert_inputs(format, dtype, tokens, hidden, width, experts, routing):
    x, chosen, weights = reference_route(*router_inputs(tokens, hidden, experts, routing, dtype), routing)
    total = experts + routing.shared
    matrices = [*random_weight(format, 2 * width, hidden, total), *random_weight(format, hidden, width, total)]
    return x, chosen, weights, matrices, routing.shared, "silu", True, 0.7


def check_experts(*shape):
    inputs = expert_inputs(*shape)
    out = torch.randn_like(inputs[0])
    expected = out.float().clone()
    reference_w8a8_experts(expected, *inputs)
    triton_w8a8_experts(out, *inputs)
    if out.dtype == torch.float32:
        assert_close(out, expected, out.dtype)
        return
    # A gated row whose peak rounds the other way in 16 bits gets other codes, and FP8's are up to 12% apart.
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.mean() < 0.015
    assert errors.max() < 0.04


@pytest.mark.parametrize("dtype", LARGEST_CODE)
def test_every_code_and_every_tie_rounds_as_in_torch(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype).float()
    codes = codes[codes.abs() <= LARGEST_CODE[dtype]].sort().values
    middles = (codes[1:] + codes[:-1]) / 2
    row = torch.cat([codes, middles, middles * 1.001, middles * 0.999])
    x = torch.stack([row, row * 1e-6, row * 0])
    for actual, expected in zip(triton_quantize(x, dtype, 1), reference_quantize(x, dtype, 1), strict=True):
        assert torch.equal(actual.float(), expected.float())
    torch.testing.assert_close(dequantize(*triton_quantize(x, dtype, 1))[0, : len(codes)], codes)


@formats
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 13, 336), (1, 8, 70), (5, 40, 1096), (70, 128, 160)])
def test_ragged_shapes(format, form, rows, width, depth):
    check_linear(format, SMALL_DTYPE, rows, width, depth, **FORMS[form])


@formats
def test_one_row_longer_than_a_block(format):
    check_linear(format, SMALL_DTYPE, 1, 6, 4096 + 272)


@formats
@pytest.mark.parametrize(("tokens", "width"), [(1, 144), (1, 40), (7, 128), (21, 136)])
def test_experts(format, tokens, width):
    check_experts(format, SMALL_DTYPE, tokens, 144, width, 4, Routing(2, False, 1.5, shared=1))


@formats
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_padding_changes_no_other_row(format):
    x, chosen, weights, matrices, *rest = expert_inputs(format, SMALL_DTYPE, 4, 144, 16, 3, Routing(2, True))

    def run():
        mixed, projected = torch.zeros_like(x), x.new_empty((4, 32))
        triton_w8a8_experts(mixed, x, chosen, weights, matrices, *rest)
        triton_w8a8_linear(projected, x, matrices[0][0], matrices[1][0], None, None, 0.0, None, False, 1.0)
        return torch.cat([mixed, projected], 1)[:2]

    clean = run()
    x[2:], chosen[3] = torch.nan, NO_EXPERT
    assert torch.equal(run(), clean)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("rows", [1, 4, 64, 100, 200, 601])
@pytest.mark.parametrize(
    ("width", "depth", "form"),
    [(28672, 4096, {"norm": True}), (4096, 14336, {"gate": "silu", "accumulate": True}), (2112, 7168, {"bias": True})],
)
def test_true_linears(format, rows, width, depth, form):
    check_linear(format, torch.bfloat16, rows, width, depth, **form)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [1, 8, 256, 1100])
@pytest.mark.parametrize("shape", [(2048, 1408, 64, V2_LITE), (7168, 128, 256, R1)], ids=["v2-lite", "r1's sixteenth"])
def test_true_experts(format, tokens, shape):
    check_experts(format, torch.bfloat16, tokens, *shape)
