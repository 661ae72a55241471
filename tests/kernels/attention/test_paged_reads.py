"""The attention kernels read only the slots that a step may see: every other slot of the cache holds NaN."""

import pytest
import torch

from aserve.kernels.attention.decode import DecodeAttention
from aserve.kernels.attention.mla_tail import attend_recent
from aserve.kernels.attention.prefill import prefill_attention
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn, spaced_pages
from tests.tiny import DEVICE

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, SCALE = 4, 2, 32, 16, 0.3


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def dense_attention(queries, keys, values, positions, window):
    """`keys` and `values` are [positions, KV heads, head_dim]."""
    keys, values = (part.float().repeat_interleave(HEADS // KV_HEADS, 1) for part in (keys, values))
    distance = positions[:, None] - torch.arange(len(keys), device=DEVICE)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * SCALE
    scores.masked_fill_((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def check(dtype, start, count, window, gap=0, head_dim=HEAD_DIM):
    """One request's `count` tokens from position `start`. A single token is a decode."""
    length = start + count
    num_pages = -(-length // PAGE_SIZE)
    page_table = torch.randperm(num_pages, dtype=torch.int32, device=DEVICE)[None]
    cache, _ = spaced_pages(poisoned(num_pages, 2, KV_HEADS, PAGE_SIZE, head_dim, dtype=dtype), gap)
    kv = randn(length, 2, KV_HEADS, head_dim, dtype=dtype)
    kept = torch.arange(max(start - window + 1, 0) if window else 0, length, device=DEVICE)
    cache[page_table[0, kept // PAGE_SIZE], :, :, kept % PAGE_SIZE] = kv[kept]

    queries, out = randn(count, HEADS, head_dim, dtype=dtype), poisoned(count, HEADS, head_dim, dtype=dtype)
    keys, values = cache.unbind(1)
    positions = integers(range(start, length))
    step = (page_table, integers([0] * count), positions)
    if count == 1:
        decode = DecodeAttention(
            *step,
            chunk_bounds=integers([1, 1]),
            common_prefixes=integers([[0]] * 3),
            max_decodes=1,
            heads=HEADS,
            kv_heads=KV_HEADS,
            head_dim=head_dim,
            v_head_dim=head_dim,
            latent=False,
            dtype=dtype,
            window=window,
        )
        decode.run(out, queries, keys, values, SCALE, softcap=None, sinks=None)
    else:
        options = {"scale": SCALE, "window": window, "softcap": None, "latent": False}
        prefill_attention(out, queries, keys, values, *step, integers([0, count]), max_chunks=1, **options)
    assert_close(out, dense_attention(queries, kv[:, 0], kv[:, 1], positions, window), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [96, 128, 256, 512])
@pytest.mark.parametrize("window", [None, 7, 300])
def test_the_heads_that_hopper_has_its_own_kernel_for(head_dim, window):
    for start, count in [(0, 2), (3, 20), (333, 2), (320, 75), (128, 128), (900, 700)]:
        check(torch.bfloat16, start, count, window, gap=80, head_dim=head_dim)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256, 512])
@pytest.mark.parametrize("window", [None, 300])
def test_a_single_decode_over_few_and_many_blocks(head_dim, window):
    for start in (0, 70, 20000):
        check(torch.bfloat16, start, 1, window, head_dim=head_dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1, 7, 70, 300])
@pytest.mark.parametrize(("start", "count"), [(3, 20), (333, 1), (333, 2), (320, 75)])
def test_slots_before_the_window_are_never_read(dtype, start, count, window):
    check(dtype, start, count, window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 40])
def test_pages_may_lie_apart(dtype, count):
    check(dtype, 100, count, window=None, gap=80)


def test_pages_of_latents_may_lie_apart():
    rank, length = 16, 3 * PAGE_SIZE
    latents, queries = randn(length, HEAD_DIM), randn(1, HEADS, HEAD_DIM)
    keys, _ = spaced_pages(latents.view(3, 1, PAGE_SIZE, HEAD_DIM), 80)
    out, lse = randn(1, HEADS, rank), randn(1, HEADS) - 1e4  # An earlier result that weighs nothing.
    step = {"page_table": integers([[0, 1, 2]]), "rows": integers([0]), "positions": integers([length - 1])}
    attend_recent(out, lse=lse, seen=integers([0]), queries=queries, keys=keys, scale=SCALE, **step)
    assert_close(out, (queries @ latents.T * SCALE).softmax(-1) @ latents[:, :rank], out.dtype)
