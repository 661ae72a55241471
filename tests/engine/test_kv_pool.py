"""Where layers' caches lie in the pool."""

import pytest
import torch

from aserve.attention.base import AttentionLayer, AttentionSpec, KVCache
from aserve.engine.kv_pool import allocate_pool, lay_out

PAGES, PAGE_SIZE = 3, 4


def layer(window=None, kv_heads=2, head_dim=8):
    spec = AttentionSpec(4, kv_heads, head_dim, head_dim, torch.float32, 1.0, window)
    return AttentionLayer(spec, KVCache(spec.cache_spec))


def allocate(layers):
    layout = lay_out(layers)
    allocate_pool(layout, layers, torch.zeros((len(layout.windows), 2, 2), dtype=torch.int32), PAGES, PAGE_SIZE)
    return layout


@pytest.mark.parametrize(
    ("layers", "windows"),
    [
        ([layer() for _ in range(5)], (None,)),
        ([layer(None if index % 6 == 5 else 9) for index in range(12)], (None, 9, 9, 9, 9, 9)),
        ([layer(9), layer(30), layer()], (None, 30, 9)),
        ([layer(9, 4), layer(9, 4), layer(kv_heads=1, head_dim=16), layer(kv_heads=1, head_dim=16)], (None, 9, 9)),
    ],
    ids=["full", "five in six", "two windows", "two sizes"],
)
def test_a_page_is_filled_exactly_by_each_groups_layers(layers, windows):
    layout = allocate(layers)
    assert layout.windows == windows
    for group, window in enumerate(windows):
        caches = [one.cache for one in layers if one.cache.group == group]
        assert {cache.spec.window for cache in caches} == {window}
        assert sum(cache.storage[0].nbytes for cache in caches) == layout.page_bytes(PAGE_SIZE)
        values = [torch.rand(cache.storage.shape) for cache in caches]
        for cache, own in zip(caches, values, strict=True):
            cache.storage.copy_(own)
        assert all(torch.equal(cache.storage, own) for cache, own in zip(caches, values, strict=True))


def test_a_layer_that_shares_a_cache_takes_no_memory():
    first = layer()
    assert allocate([first, first._replace()]).token_bytes() == allocate([layer()]).token_bytes()
