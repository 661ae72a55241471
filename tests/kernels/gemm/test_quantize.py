"""The quantization kernel against plain torch."""

import pytest
import torch

from aserve.kernels.gemm.quantize import LARGEST_CODE, dequantize, reference_quantize, triton_quantize
from tests.tiny import DEVICE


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
