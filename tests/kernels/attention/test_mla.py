"""The kernels around latent attention against plain torch."""

import pytest
import torch

from aserve.kernels.attention.mla import (
    reference_expand_values,
    reference_mla_rope_and_cache,
    triton_expand_values,
    triton_mla_rope_and_cache,
)
from tests.kernels.checks import randn, spaced_pages
from tests.tiny import DEVICE

PAGE_SIZE = 4


def normal(*shape, dtype, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


def assert_close(got, wanted):
    tolerance = 1e-4 if got.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)


def check_store(tokens, heads, nope_dim, rope_dim, rank, absorbed, interleaved, dtype=torch.float32):
    torch.manual_seed(0)
    both = normal(tokens, heads * (nope_dim + rope_dim) + rank + rope_dim, dtype=dtype)
    raw_queries, latents = both[:, : -rank - rope_dim].unflatten(1, (heads, -1)), both[:, -rank - rope_dim :]
    w_uk = normal(heads, nope_dim, rank, dtype=dtype, scale=nope_dim**-0.5) if absorbed else None
    pages = tokens // PAGE_SIZE + 2
    page_table = torch.randperm(2 * pages, dtype=torch.int32, device=DEVICE).view(2, pages)
    positions = torch.arange(3, 3 + tokens, dtype=torch.int32, device=DEVICE)
    cos_sin_cache, norm_weight = normal(tokens + 3, rope_dim, dtype=torch.float32), normal(rank, dtype=torch.float32)

    results = []
    for store in (triton_mla_rope_and_cache, reference_mla_rope_and_cache):
        queries = both.new_zeros((tokens, heads, (rank if absorbed else nope_dim) + rope_dim))
        cache = both.new_zeros((2 * pages, 1, 1, PAGE_SIZE, rank + rope_dim))
        step = (page_table, positions % 2, positions)
        store(queries, raw_queries, latents, w_uk, cache, *step, cos_sin_cache, norm_weight, 1e-6, interleaved)
        results.append((queries, cache))
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)


def check_values(tokens, heads, rank, v_head_dim, dtype=torch.float32):
    torch.manual_seed(0)
    attn_out, w_uv = (
        normal(tokens, heads, rank, dtype=dtype),
        normal(heads, v_head_dim, rank, dtype=dtype, scale=rank**-0.5),
    )
    out = attn_out.new_zeros((tokens, heads, v_head_dim))
    triton_expand_values(out, attn_out, w_uv)
    assert_close(out, reference_expand_values(attn_out, w_uv))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tokens", "absorbed"), [(1, True), (18, True), (65, True), (5, False)])
def test_store(tokens, absorbed, interleaved):
    check_store(tokens, 3, 40, 12, 72, absorbed, interleaved)


@pytest.mark.parametrize("store", [reference_mla_rope_and_cache, triton_mla_rope_and_cache])
def test_latents_are_stored_in_pages_that_lie_apart(store):
    page_table = torch.tensor([[3, 1, 2]], dtype=torch.int32, device=DEVICE)
    positions = torch.arange(3, 10, dtype=torch.int32, device=DEVICE)
    inputs, expected = (randn(7, 2, 24), randn(7, 2, 24), randn(7, 40), None), randn(4, 1, 1, PAGE_SIZE, 40)
    cache, gaps = spaced_pages(expected, 80)
    rest = (page_table, positions * 0, positions, randn(10, 8), randn(32), 1e-6, False)
    reference_mla_rope_and_cache(*inputs, expected, *rest)
    store(*inputs, cache, *rest)
    assert_close(cache, expected)
    assert gaps.isnan().all()


@pytest.mark.parametrize("tokens", [1, 18, 65])
def test_values(tokens):
    check_values(tokens, 3, 72, 20)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize(
    ("heads", "nope_dim", "rope_dim", "rank", "interleaved", "dtype"),
    [(16, 128, 64, 512, True, torch.bfloat16), (40, 64, 32, 256, False, torch.float16)],
    ids=["deepseek-v2-lite", "minicpm3-4b"],
)
def test_true_shapes(tokens, heads, nope_dim, rope_dim, rank, interleaved, dtype):
    for absorbed in (True, False):
        check_store(tokens, heads, nope_dim, rope_dim, rank, absorbed, interleaved, dtype)
    check_values(tokens, heads, rank, nope_dim, dtype)
