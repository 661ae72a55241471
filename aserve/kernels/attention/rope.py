"""Everything between the QKV projection and attention: head norms, rotation by halves, and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import cdiv, custom_op, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.norm import reference_rms_norm

_HEADS_PER_PROGRAM = 16


def rope_and_cache(
    qkv: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weights: Tensor | None,
    eps: float,
) -> Tensor:
    """Writes keys and values into `cache` [pages, 2, heads, page size, width] and returns the queries.

    `cos_sin_cache` holds each position's cosines, then its sines.
    `norm_weights` [2, width] are the query's and the key's norm.
    """
    _, _, kv_heads, _, width = cache.shape
    queries = qkv.new_empty((qkv.shape[0], qkv.shape[1] // width - 2 * kv_heads, width))
    store = triton_rope_and_cache if qkv.is_cuda else reference_rope_and_cache
    store(queries, qkv, cache, page_table, rows, positions, cos_sin_cache, norm_weights, eps)
    return queries


def reference_rope_and_cache(
    queries: Tensor,
    qkv: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weights: Tensor | None,
    eps: float,
) -> None:
    _, _, kv_heads, _, width = cache.shape
    heads = queries.shape[1]
    turned, values = qkv.unflatten(1, (-1, width)).split([heads + kv_heads, kv_heads], dim=1)
    turned = turned.float()
    if norm_weights is not None:
        parts = turned.split([heads, kv_heads], dim=1)
        turned = torch.cat(
            [reference_rms_norm(parts[0], norm_weights[0], eps), reference_rms_norm(parts[1], norm_weights[1], eps)], 1
        )
    cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = turned.split([half, half, width - 2 * half], dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(qkv.dtype)
    queries.copy_(turned[:, :heads])
    reference_store(cache, page_table, rows, positions, torch.stack([turned[:, heads:], values], dim=1))


def reference_store(cache: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor, stored: Tensor) -> None:
    """Writes `stored` [tokens, keys and values, heads, width]. Like the kernels, it saturates an 8-bit cache."""
    if cache.dtype != stored.dtype:
        most = torch.finfo(cache.dtype).max
        stored = stored.clamp(-most, most).to(cache.dtype)
    cache[page_table[rows, positions // cache.shape[3]], :, :, positions % cache.shape[3]] = stored


def page_gap(cache: Tensor) -> int:
    """Elements between the end of one page and the start of the next. Only the inside of a page must be contiguous."""
    return cache.stride(0) - cache.shape[1:].numel()


@custom_op("queries", "cache")
def triton_rope_and_cache(
    queries: Tensor,
    qkv: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weights: Tensor | None,
    eps: float,
) -> None:
    tokens, heads, width = queries.shape
    _, _, kv_heads, page_size, _ = cache.shape
    half = cos_sin_cache.shape[1] // 2
    grid = (tokens, cdiv(heads + 2 * kv_heads, _HEADS_PER_PROGRAM))
    _rotate_and_store[grid](
        *(queries, qkv, cache, page_table, rows, positions, cos_sin_cache, norm_weights, eps, page_table.stride(0)),
        *(heads, kv_heads, width, page_size, half, next_power_of_2(half), next_power_of_2(width), _HEADS_PER_PROGRAM),
        PAGE_GAP=page_gap(cache),
        **pdl_options(qkv.device),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    table_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAGE_GAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]  # Query heads, key heads, value heads.
    column = tl.arange(0, HALF_BLOCK)[None, :]
    is_head = head < HEADS + 2 * KV_HEADS
    is_value = head >= HEADS + KV_HEADS
    inside = is_head & (column < HALF)

    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
    cos = tl.load(cos_sin_cache + position * 2 * HALF + column, column < HALF, 0.0)
    sin = tl.load(cos_sin_cache + position * 2 * HALF + HALF + column, column < HALF, 0.0)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    query = queries + (token * HEADS + head) * WIDTH
    slot = cache + ((page * 2 * KV_HEADS + head - HEADS) * PAGE_SIZE + position % PAGE_SIZE) * WIDTH
    if PAGE_GAP:
        slot += page * PAGE_GAP
    if norm_weights is not None:
        norm_weight = norm_weights + (head >= HEADS) * WIDTH + column
        first_gain, second_gain = tl.load(norm_weight, inside, 0.0), tl.load(norm_weight + HALF, inside, 0.0)

    pdl_wait(PDL)
    first = tl.load(source + column, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + column, inside, 0.0).to(tl.float32)
    x, y = first, second
    if norm_weights is not None:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if 2 * HALF < WIDTH:  # The norm spans the whole head, so it includes the part that is not rotated.
            rest = 2 * HALF + tl.arange(0, WIDTH_BLOCK)[None, :]
            z = tl.load(source + rest, is_head & (rest < WIDTH), 0.0).to(tl.float32)
            squares += tl.sum(z * z, 1, keep_dims=True)
        shrink = tl.rsqrt(squares / WIDTH + eps)
        x, y = x * shrink * first_gain, y * shrink * second_gain
    _store_heads(query, slot, column, tl.where(is_value, first, x * cos - y * sin), head < HEADS, inside)
    _store_heads(query, slot, HALF + column, tl.where(is_value, second, y * cos + x * sin), head < HEADS, inside)
    if 2 * HALF < WIDTH:
        rest = 2 * HALF + tl.arange(0, WIDTH_BLOCK)[None, :]
        unturned = is_head & (rest < WIDTH)
        passed = tl.load(source + rest, unturned)
        if norm_weights is not None:
            rest_weight = tl.load(norm_weights + (head >= HEADS) * WIDTH + rest, unturned, 0.0)
            passed = tl.where(is_value, z, z * shrink * rest_weight)
        _store_heads(query, slot, rest, passed, head < HEADS, unturned)


@triton.jit
def _store_heads(
    query: tl.tensor, slot: tl.tensor, column: tl.tensor, value: tl.tensor, is_query: tl.tensor, inside: tl.tensor
) -> None:
    tl.store(query + column, value, inside & is_query)
    tl.store(slot + column, value, inside & ~is_query)
