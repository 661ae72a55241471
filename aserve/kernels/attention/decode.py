"""Split-KV attention for one query token per request, balanced on the device.

A segment is a run of keys with the queries that read it: one for each request's own keys, and one for each tile of
requests that share a prefix, which is then read once. All segments are laid end to end and cut into equal shares, one
per worker, so every multiprocessor streams the same number of bytes whatever the lengths. Worker w leaves its part of
segment s at index w + s, and a second kernel merges each request's parts.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import (
    NO_SCORE,
    HeadShape,
    attend_block,
    block_bytes,
    cache_strides,
    empty_state,
    find_pages,
    head_shape,
    load_part,
    locate,
)
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch_rows,
)

_RECORD = tl.constexpr(8)  # Integers in a record of any table below.


class Tiling(NamedTuple):
    rows: int  # A row is one token's one head.
    keys: int
    warps: int
    stages: int
    resident: int  # Programs that fit one multiprocessor at a time.


@functools.cache
def _tiling(shape: HeadShape, group: int, element_size: int, device: Chip, alone: bool) -> Tiling:
    token_bytes = block_bytes(shape, element_size)
    rows = max(min(next_power_of_2(group), 64, 32768 // element_size // shape.value_block), 16)
    keys = 64 if token_bytes <= 512 else 32 if token_bytes <= 1280 else 16
    if element_size > 2 or device.capability != 90:
        return Tiling(rows, keys, warps=4, stages=2, resident=3 if device.shared_bytes >= 160 << 10 else 2)
    if alone:  # Above 48 KiB of shared memory, Triton shrinks the L1 cache that the products around it depend on.
        return Tiling(16, keys, warps=4, stages=2, resident=4 if token_bytes <= 512 else 2)
    if token_bytes > 512:
        return Tiling(rows, keys, warps=4, stages=3, resident=2)
    if group == 1:
        return Tiling(rows, keys, warps=4, stages=2, resident=4)
    return Tiling(64, keys, warps=4, stages=3, resident=2)  # Hopper's widest products, and room for many sharers.


class DecodeAttention:
    """The division of one step's work, made once and used by every layer of the same shape.

    The first `chunk_bounds[0]` tokens are decodes; `max_decodes` bounds that count.
    `common_prefixes` [3, at least that] gives
    each the length of the prefix that it shares, and the first and the end of the adjacent decodes that share it.
    """

    def __init__(
        self,
        page_table: Tensor,
        rows: Tensor,
        positions: Tensor,
        chunk_bounds: Tensor,
        common_prefixes: Tensor,
        max_decodes: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int,
        latent: bool,
        dtype: torch.dtype,
        window: int | None,
    ) -> None:
        device = rows.device
        self._page_table = page_table
        self._chunk_bounds = chunk_bounds
        self._max_decodes = max_decodes
        self._shape = head_shape(head_dim, v_head_dim, latent)
        self._group = heads // kv_heads
        self._tiling = tiling = _tiling(self._shape, self._group, dtype.itemsize, chip(device), max_decodes == 1)
        self._tile_heads = min(self._group, tiling.rows)
        self._lanes = kv_heads * cdiv(self._group, tiling.rows)
        self._workers = max(chip(device).num_sms * tiling.resident // self._lanes, 1)

        segments = max_decodes + cdiv(2 * max_decodes, 3)  # At worst, three sharers fill two tiles.
        self._segments = rows.new_empty((segments, _RECORD.value))
        self._shares = rows.new_empty((self._workers, _RECORD.value))
        self._parts = rows.new_empty((max_decodes, _RECORD.value))
        parts = (self._workers + segments, self._lanes, tiling.rows)
        self._part_values = rows.new_empty((*parts, v_head_dim), dtype=torch.float32)
        self._part_weights = rows.new_empty(parts, dtype=torch.float32)
        block = 64 if max_decodes <= 64 else max(next_power_of_2(max_decodes), 512)
        _divide[(self._workers,)](
            *(
                self._segments,
                self._shares,
                self._parts,
                rows,
                positions,
                chunk_bounds,
                common_prefixes,
                common_prefixes.stride(0),
            ),
            *(window, tiling.rows // self._tile_heads, tiling.keys, block),
        )

    def run(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float | None
    ) -> None:
        tiling, shape, options = self._tiling, self._shape, pdl_options(out.device)
        _attend_share[(self._lanes, self._workers)](
            *(self._part_values, self._part_weights, queries, keys, values, self._page_table),
            *(self._segments, self._shares, scale, self._page_table.stride(0), *queries.stride()[:2]),
            *cache_strides(keys, values),
            *(self._group, self._tile_heads, keys.shape[2], softcap, tiling.rows, tiling.keys, *shape),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **options,
        )
        heads = out.shape[1]
        few = 4 * self._max_decodes <= self._workers  # Few requests are each cut into many parts.
        columns = min(shape.value_block, 128)
        slices = cdiv(shape.value, columns)
        tokens = min(self._max_decodes, cdiv(24 * chip(out.device).num_sms, heads * slices))
        _merge[(heads, tokens, slices)](
            *(out, self._part_values, self._part_weights, self._parts, self._chunk_bounds),
            *(self._group, self._tile_heads, self._lanes, tiling.rows, shape.value, columns),
            32 if self._max_decodes <= 8 else 8 if few else 4,
            num_warps=4 if self._max_decodes <= 8 else 1,
            **options,
        )


@triton.jit(do_not_specialize=["sharing_stride"])
def _divide(
    segments: tl.tensor,
    shares: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    common_prefixes: tl.tensor,
    sharing_stride: int,
    WINDOW: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    worker = tl.program_id(0)
    count = tl.load(chunk_bounds)
    token = tl.arange(0, BLOCK)
    real = token < count
    end = tl.load(positions + token, real, -1) + 1
    shared = tl.load(common_prefixes + token, real & (WINDOW is None and TILE_TOKENS > 1), 0)
    begin = shared
    if WINDOW is not None:
        begin = tl.maximum(end - WINDOW, 0)
    place = (token - tl.load(common_prefixes + sharing_stride + token, real, 0)) % TILE_TOKENS
    leads = (shared > 0) & (place == 0)

    # Own segments come first, then the shared ones. A tile's later members see its leader's running sums.
    own_blocks = tl.cdiv(end - begin, KEYS)
    own_end = tl.cumsum(own_blocks)
    shared_blocks = tl.cdiv(shared, KEYS)
    shared_end = tl.sum(own_blocks) + tl.cumsum(tl.where(leads, shared_blocks, 0))
    shared_segment = count + tl.cumsum(leads.to(tl.int32)) - 1
    total = tl.max(shared_end)
    share = tl.maximum(tl.cdiv(total, tl.num_programs(0)), 1)

    low = worker * share
    high = tl.minimum(low + share, total)
    finished = (real & (own_end <= low)).to(tl.int32) + (leads & (shared_end <= low)).to(tl.int32)
    begun = (real & (own_end - own_blocks < high)).to(tl.int32)
    begun += (leads & (shared_end - shared_blocks < high)).to(tl.int32)
    tl.store(shares + worker * _RECORD, low)
    tl.store(shares + worker * _RECORD + 1, high)
    tl.store(shares + worker * _RECORD + 2, tl.sum(finished))
    tl.store(shares + worker * _RECORD + 3, tl.sum(begun))

    if worker == 0:
        row = tl.load(rows + token, real, 0)
        members = tl.minimum(tl.load(common_prefixes + 2 * sharing_stride + token, real, 0) - token, TILE_TOKENS)
        _store_record(segments + token * _RECORD, (row, begin, end, own_end - own_blocks, token, 1), real)
        record = (row, 0, shared, shared_end - shared_blocks, token, members)
        _store_record(segments + shared_segment * _RECORD, record, leads)
        own_worker = (own_end - own_blocks) // share
        shared_worker = (shared_end - shared_blocks) // share
        own_parts = (own_end - 1) // share - own_worker + 1
        shared_parts = tl.where(shared > 0, (shared_end - 1) // share - shared_worker + 1, 0)
        summary = (own_worker + token, own_parts, shared_worker + shared_segment, shared_parts, place)
        _store_record(parts + token * _RECORD, summary, real)


@triton.jit
def _store_record(targets: tl.tensor, fields: tl.tuple, wanted: tl.tensor) -> None:
    for index in tl.static_range(len(fields)):
        tl.store(targets + index, fields[index], wanted)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_share(
    part_values: tl.tensor,
    part_weights: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    segments: tl.tensor,
    shares: tl.tensor,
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
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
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
    lane, worker = tl.program_id(0), tl.program_id(1)  # A lane is a KV head, or a tile of its many query heads.
    lanes_per_head = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head = lane // lanes_per_head
    row = tl.arange(0, ROWS)
    member = lane % lanes_per_head * TILE_HEADS + row % TILE_HEADS
    column = tl.arange(0, VALUE_BLOCK)[None, :]

    share = shares + worker * _RECORD
    low, high = tl.load(share), tl.load(share + 1)
    for segment in range(tl.load(share + 2), tl.load(share + 3)):
        record = segments + segment * _RECORD
        origin = tl.load(record + 1) - tl.load(record + 3) * KEYS  # The key position that block 0 would have.
        begin = tl.maximum(tl.load(record + 1), origin + low * KEYS)
        end = tl.minimum(tl.load(record + 2), origin + high * KEYS)
        token = tl.load(record + 4) + row // TILE_HEADS
        wanted = (row // TILE_HEADS < tl.load(record + 5)) & (member < GROUP)
        pages = page_table + tl.load(record) * table_stride
        cache = (
            keys + kv_head * KEY_HEAD_STRIDE,
            KEY_PAGE_STRIDE,
            KEY_STRIDE,
            values + kv_head * VALUE_HEAD_STRIDE,
            VALUE_PAGE_STRIDE,
            VALUE_STRIDE,
        )
        key = begin + tl.arange(0, KEYS)
        page = find_pages(pages, key, end, PAGE_SIZE)
        if PDL:  # L2 is coherent, so it does no harm that the newest key is not written yet.
            key_starts, value_starts = locate(cache, page, key, PAGE_SIZE)
            prefetch_rows(key_starts, MAIN + TAIL)
            if not LATENT:
                prefetch_rows(value_starts, VALUE)

        pdl_wait(PDL)
        starts = queries + token * query_stride + (kv_head * GROUP + member) * query_head_stride
        query = (load_part(starts, wanted, MAIN, MAIN_BLOCK), load_part(starts + MAIN, wanted, TAIL, TAIL_BLOCK))
        state = empty_state(ROWS, VALUE_BLOCK)
        for start in range(begin, end, KEYS):
            key = start + tl.arange(0, KEYS)
            present = key < end
            state = attend_block(
                state,
                query,
                cache,
                page,
                key,
                present,
                present[None, :],
                scale,
                SOFTCAP,
                PAGE_SIZE,
                MAIN,
                TAIL,
                VALUE,
                LATENT,
            )
            page = find_pages(pages, key + KEYS, end, PAGE_SIZE)

        mixed, best, total = state
        part = ((worker + segment) * tl.num_programs(0) + lane) * ROWS + row
        tl.store(
            part_values + part[:, None] * VALUE + column, mixed / total[:, None], wanted[:, None] & (column < VALUE)
        )
        tl.store(part_weights + part, best + tl.log2(total), wanted)
    pdl_wait(PDL)


@triton.jit
def _merge(
    out: tl.tensor,
    part_values: tl.tensor,
    part_weights: tl.tensor,
    parts: tl.tensor,
    chunk_bounds: tl.tensor,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    head = tl.program_id(0)
    lane = head // GROUP * ((GROUP + TILE_HEADS - 1) // TILE_HEADS) + head % GROUP // TILE_HEADS
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    for token in range(tl.program_id(1), tl.load(chunk_bounds), tl.num_programs(1)):
        record = parts + token * _RECORD
        own_first, own_parts, shared_first = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        count = own_parts + tl.load(record + 3)
        shared_row = tl.load(record + 4) * TILE_HEADS

        pdl_wait(PDL)
        mixed = tl.zeros((COLUMNS,), tl.float32)
        best = tl.full((), NO_SCORE, tl.float32)
        total = tl.zeros((), tl.float32)
        for start in range(0, count, PARTS):
            index = start + tl.arange(0, PARTS)
            own = index < own_parts
            part = tl.where(own, own_first + index, shared_first + index - own_parts)
            part = (part * LANES + lane) * ROWS + tl.where(own, 0, shared_row) + head % GROUP % TILE_HEADS
            scores = tl.load(part_weights + part, index < count, float("-inf"))
            value = tl.load(
                part_values + part[:, None] * VALUE + column, (index < count)[:, None] & (column < VALUE), 0.0
            )
            new_best = tl.maximum(best, tl.max(scores))
            weights, decay = tl.exp2(scores - new_best), tl.exp2(best - new_best)
            mixed = mixed * decay + tl.sum(weights[:, None] * value, 0)
            best, total = new_best, total * decay + tl.sum(weights)
        tl.store(out + (token * tl.num_programs(0) + head) * VALUE + column, mixed / total, column < VALUE)
    pdl_wait(PDL)
