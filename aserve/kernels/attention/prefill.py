"""Causal attention of prompt chunks over the paged cache. Chunk bounds and positions are read on the device."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import (
    HeadShape,
    attend_block,
    block_bytes,
    cache_strides,
    empty_state,
    find_pages,
    head_shape,
    load_part,
)
from aserve.kernels.launch import Chip, cdiv, chip, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait


class Tiling(NamedTuple):
    rows: int  # A row is one token's one head; the heads of a tile share their keys.
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # For each thread, if fewer than the compiler would take.


_CROWD = 320  # Rows for each multiprocessor, from which a step keeps two programs busy on every one.


@functools.cache
def _tiling(shape: HeadShape, element_size: int, device: Chip, crowded: bool) -> Tiling:
    token_bytes = block_bytes(shape, element_size)
    if element_size > 2 or device.shared_bytes < 160 << 10:
        wide = token_bytes > 512
        return Tiling(16 if wide else 64, 16 if wide else 32, warps=4, stages=2)
    if device.capability != 90:
        return Tiling(32 if shape.value_block > 256 else 64, 64 if token_bytes <= 512 else 32, warps=4, stages=2)
    if shape.value_block > 256:
        return Tiling(64, 64, warps=8, stages=2)
    if shape.value_block > 128:
        return Tiling(128, 64, warps=8, stages=3 if token_bytes <= 640 else 2)
    # These leave room for a second program on the multiprocessor, whose softmax overlaps the first one's products.
    if token_bytes <= 256 or token_bytes > 512:
        return Tiling(64, 64, warps=4, stages=2)
    if token_bytes <= 320:
        return Tiling(128, 64, warps=8, stages=3, registers=128)
    if crowded and not shape.tail:
        return Tiling(128, 64, warps=8, stages=2, registers=128)
    return Tiling(128, 128, warps=8, stages=3)


def prefill_attention(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    chunk_bounds: Tensor,
    max_chunks: int,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    latent: bool,
) -> None:
    """Fills `out` [tokens, heads, value width] for the tokens of each chunk.

    Chunk i is the tokens from `chunk_bounds[i]` to `chunk_bounds[i + 1]`; unused bounds repeat the last one.
    """
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, v_head_dim = values.shape
    shape = head_shape(head_dim, v_head_dim, latent)
    device = chip(queries.device)
    tiling = _tiling(shape, queries.element_size(), device, crowded=tokens * heads >= _CROWD * device.num_sms)
    group = heads // kv_heads
    # Rows of one token may straddle tiles, so any group size fills them.
    tiles = cdiv(tokens * group, tiling.rows) + max_chunks - 1
    _prefill_attention[(tiles * kv_heads,)](
        *(out, queries, keys, values, page_table, rows, positions, chunk_bounds, scale, page_table.stride(0)),
        *queries.stride()[:2],
        *cache_strides(keys, values),
        *(kv_heads, group, page_size, window, softcap, len(chunk_bounds) - 1, next_power_of_2(len(chunk_bounds) - 1)),
        *(tiling.rows, tiling.keys, *shape),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        **pdl_options(queries.device),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _prefill_attention(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    scale: float,
    table_stride: int,
    query_stride: int,
    query_head_stride: int,
    KEY_PAGE_STRIDE: tl.constexpr,
    KEY_HEAD_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_PAGE_STRIDE: tl.constexpr,
    VALUE_HEAD_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MAIN: tl.constexpr,
    MAIN_BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    LATENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    chunk = tl.arange(0, CHUNK_BLOCK)
    begins = tl.load(chunk_bounds + chunk, chunk < CHUNKS, 0)
    ends = tl.load(chunk_bounds + chunk + 1, chunk < CHUNKS, 0)
    tiles = tl.cdiv((ends - begins) * GROUP, ROWS)
    tile = tl.sum(tiles) - 1 - tl.program_id(0) // KV_HEADS  # Late tiles see the most keys, so they start first.
    pdl_wait(PDL)
    if tile < 0:
        return
    earlier = tl.cumsum(tiles) <= tile
    tile -= tl.sum(tl.where(earlier, tiles, 0))
    begin = tl.load(chunk_bounds + tl.sum(earlier.to(tl.int32)))
    length = tl.load(chunk_bounds + tl.sum(earlier.to(tl.int32)) + 1) - begin

    row = tile * ROWS + tl.arange(0, ROWS)
    wanted = row < length * GROUP
    token = (begin + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    query_starts = queries + token * query_stride + head.to(tl.int64) * query_head_stride
    query = (
        load_part(query_starts, wanted, MAIN, MAIN_BLOCK),
        load_part(query_starts + MAIN, wanted, TAIL, TAIL_BLOCK),
    )
    pages = page_table + tl.load(rows + begin) * table_stride
    cache = (
        keys + kv_head * KEY_HEAD_STRIDE,
        KEY_PAGE_STRIDE,
        KEY_STRIDE,
        values + kv_head * VALUE_HEAD_STRIDE,
        VALUE_PAGE_STRIDE,
        VALUE_STRIDE,
    )

    origin = tl.load(positions + begin)
    position = origin + row // GROUP
    first = origin + tile * ROWS // GROUP
    stop = origin + tl.minimum(tl.cdiv((tile + 1) * ROWS, GROUP), length)
    # Blocks from `open_begin` to `open_end` are visible to every row; those on either side need masks.
    open_end = (first + 1) // KEYS * KEYS
    window_begin = 0
    open_begin = 0
    if WINDOW is not None:
        window_begin = tl.maximum(first - WINDOW + 1, 0) // KEYS * KEYS
        open_begin = tl.minimum(tl.cdiv(tl.maximum(stop - WINDOW, 0), KEYS) * KEYS, open_end)

    state = empty_state(ROWS, VALUE_BLOCK)
    everything = tl.full((KEYS,), True, tl.int1)
    page = find_pages(pages, open_begin + tl.arange(0, KEYS), stop, PAGE_SIZE)
    for start in range(open_begin, open_end, KEYS):
        key = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        state = attend_block(
            state, query, cache, page, key, everything, None, scale, SOFTCAP, PAGE_SIZE, MAIN, TAIL, VALUE, LATENT
        )
        page = find_pages(pages, key + KEYS, stop, PAGE_SIZE)
    skipped = open_end - open_begin
    for start in tl.range(window_begin, stop - skipped, KEYS, num_stages=1):
        key = tl.multiple_of(tl.where(start < open_begin, start, start + skipped), KEYS) + tl.arange(0, KEYS)
        page = find_pages(pages, key, stop, PAGE_SIZE)
        present = key < stop
        visible = key[None, :] <= position[:, None]
        if WINDOW is not None:
            # Pages before the window may have been freed and hold NaN, which a weight of zero would not cancel.
            present &= key > first - WINDOW
            visible &= key[None, :] > position[:, None] - WINDOW
        state = attend_block(
            state, query, cache, page, key, present, visible, scale, SOFTCAP, PAGE_SIZE, MAIN, TAIL, VALUE, LATENT
        )

    mixed, _, total = state
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    targets = out + (token * KV_HEADS * GROUP + head)[:, None] * VALUE + column
    tl.store(targets, mixed * (1.0 / tl.where(wanted, total, 1.0))[:, None], wanted[:, None] & (column < VALUE))
