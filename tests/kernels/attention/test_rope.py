import pytest
import torch

from aserve.kernels.attention.rope import reference_rope_and_cache, triton_rope_and_cache
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn, spaced_pages
from tests.tiny import DEVICE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotary_dim", "head_norms"),
    [
        (16, 8, 128, 128, True),
        (9, 3, 64, 64, False),
        (4, 4, 96, 96, False),
        (6, 2, 128, 96, False),
        (6, 2, 128, 96, True),
        (16, 2, 80, 20, True),
    ],
)
def test_rope_and_cache(dtype, heads, kv_heads, head_dim, rotary_dim, head_norms):
    page_table = torch.tensor([[0, 0], [3, 1], [2, 4]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1, 2, 2], [15, 16, 0, 31]], dtype=torch.int32, device=DEVICE)
    qkv, cache = (
        randn(4, (heads + 2 * kv_heads) * head_dim, dtype=dtype),
        randn(5, 2, kv_heads, 16, head_dim, dtype=dtype),
    )
    rest = (page_table, rows, positions, randn(32, rotary_dim), randn(2, head_dim) if head_norms else None, 0.1)
    expected_queries, expected_cache = randn(4, heads, head_dim), cache.float().clone()
    reference_rope_and_cache(expected_queries, qkv.float(), expected_cache, *rest)
    queries = poisoned(4, heads, head_dim, dtype=dtype)
    triton_rope_and_cache(queries, qkv, cache, *rest)
    assert_close(queries, expected_queries, dtype)
    assert_close(cache, expected_cache, dtype)


@pytest.mark.parametrize("store", [reference_rope_and_cache, triton_rope_and_cache])
def test_keys_and_values_are_stored_in_pages_that_lie_apart(store):
    page_table = torch.tensor([[0, 0], [3, 1], [2, 4]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1, 2, 2], [15, 16, 0, 31]], dtype=torch.int32, device=DEVICE)
    qkv, queries, expected = randn(4, 8 * 32), randn(4, 4, 32), randn(5, 2, 2, 16, 32)
    cache, gaps = spaced_pages(expected, 80)
    rest = (page_table, rows, positions, randn(32, 32), None, 0.0)
    reference_rope_and_cache(queries, qkv, expected, *rest)
    store(queries, qkv, cache, *rest)
    assert_close(cache, expected, cache.dtype)
    assert gaps.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_parts", [0, 1, 2])
def test_normalized_values_that_may_be_the_keys_or_another_layers(dtype, kv_parts):
    page_table = torch.tensor([[0, 0], [3, 1]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1], [15, 16]], dtype=torch.int32, device=DEVICE)
    qkv, cache = randn(2, 16 + (5 + 2 * kv_parts) * 512, dtype=dtype)[:, 16:], randn(4, 2, 2, 16, 512, dtype=dtype)
    rest = (page_table, rows, positions, randn(32, 512), randn(2, 512), 0.1, kv_parts, True)
    expected_queries, expected_cache, queries = (
        randn(2, 5, 512),
        cache.float().clone(),
        poisoned(2, 5, 512, dtype=dtype),
    )
    reference_rope_and_cache(expected_queries, qkv.float(), expected_cache, *rest)
    triton_rope_and_cache(queries, qkv, cache, *rest)
    assert_close(queries, expected_queries, dtype)
    assert_close(cache, expected_cache, dtype)


@pytest.mark.parametrize("by_pair", [False, True])
def test_rotary_positions_apart_from_the_slots(by_pair):
    page_table = torch.tensor([[0, 0], [3, 1], [2, 4]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1, 2, 2], [15, 16, 9, 31]], dtype=torch.int32, device=DEVICE)
    row_offsets = torch.tensor([0, -7, -2], dtype=torch.int32, device=DEVICE)
    pair_offsets = torch.randint(-5, 3, (4, 12), dtype=torch.int32, device=DEVICE) if by_pair else None
    qkv, cache, queries = randn(4, 8 * 32), randn(5, 2, 2, 16, 32), poisoned(4, 4, 32, dtype=torch.float32)
    rest = (page_table, rows, positions, randn(32, 24), randn(2, 32), 0.1, 2, False, row_offsets, pair_offsets)
    expected_queries, expected_cache = randn(4, 4, 32), cache.clone()
    reference_rope_and_cache(expected_queries, qkv, expected_cache, *rest)
    triton_rope_and_cache(queries, qkv, cache, *rest)
    assert_close(queries, expected_queries, cache.dtype)
    assert_close(cache, expected_cache, cache.dtype)
