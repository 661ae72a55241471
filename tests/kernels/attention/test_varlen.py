import pytest
import torch

from aserve.attention.selfcheck import TOLERANCE
from aserve.kernels.attention.varlen import reference_varlen_attention, relative_error, triton_varlen_attention
from tests.kernels.checks import DTYPES, assert_close, randn
from tests.tiny import DEVICE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (26, None), (32, 5), (128, 70)])
def test_sequences_see_only_themselves(dtype, head_dim, window):
    cu_seqlens = torch.tensor([0, 3, 4, 68, 131, 300, 301, 301, 301], dtype=torch.int32, device=DEVICE)
    qkv = randn(320, 3, 2, head_dim, dtype=dtype)
    qkv[3], qkv[301:] = torch.nan, torch.nan  # A neighbour that has overflowed, and padding.
    sound = [*range(3), *range(4, 301)]
    expected = reference_varlen_attention(qkv.float(), cu_seqlens, window)
    assert_close(triton_varlen_attention(qkv, cu_seqlens, window)[sound], expected[sound], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 64])
def test_the_self_check_passes(dtype, window):
    assert relative_error(2, 32, window, torch.device(DEVICE), dtype) < TOLERANCE[dtype]
