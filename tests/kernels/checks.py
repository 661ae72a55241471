import pytest
import torch

from tests.tiny import DEVICE

# The interpreter computes in NumPy, which has no bfloat16.
DTYPES = [torch.float32, *(pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16))]
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def poisoned(*shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def spaced_pages(cache, gap):
    """A copy of `cache` with `gap` elements of NaN after each page, and a view of those gaps."""
    size = cache[0].numel()
    storage = poisoned(len(cache), size + gap, dtype=cache.dtype)
    return storage[:, :size].view(cache.shape).copy_(cache), storage[:, size:]


def assert_close(actual, expected, dtype):
    """Each row's error, relative to the row or to the typical one. NaN never passes."""
    actual, expected = actual.double().flatten(0, -2), expected.double().flatten(0, -2)
    norms = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1) / norms.clamp(min=norms.mean())
    assert errors.max().item() < _TOLERANCES[dtype]
