"""Split-KV attention (flash-decoding) for one query token per request, balanced on the device.

A segment is a run of keys with the queries that read it. Each request has one for its own keys. Requests with a common
prefix also form tiles, each with one segment for the prefix, which is thus read once per tile (cascade attention).

1. `_schedule_splits` lays all segments end to end, in blocks of BLOCK_N keys, and cuts them into equal splits. Every SM
   then streams the same number of bytes, whatever the requests' lengths.
2. `_decode_split_kv` attends over each split. Where split i overlaps segment s, it writes a partial output and its
   log-sum-exp (lse) at index i + s. Both numbers only grow along the keys, so no two overlaps get the same index.
3. `_merge_splits` combines each request's partial outputs.

The first kernel runs once per step, and passes three int32 tables to the other two, which run in every layer:

    segments[s]      page table row, first key, end key, first block, first token, number of tokens
    splits[i]        first block, end block, first segment, end segment
    merges[token]    first own partial, their count, first prefix partial, their count, the token's place in its tile
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import (
    INITIAL_MAX,
    LOG2_E,
    HeadShape,
    attend_block,
    head_shape,
    initial_state,
    kv_pointers,
    load_page_ids,
    load_rows,
)
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch_rows,
)

_RECORD = tl.constexpr(8)  # The row stride of all three tables.


class Tiling(NamedTuple):
    block_m: int  # Query rows. A row is one head of one token.
    block_n: int  # Keys.
    num_warps: int
    num_stages: int
    programs_per_sm: int  # How many fit at a time.


@functools.cache
def _tiling(shape: HeadShape, num_queries_per_kv: int, element_size: int, device: Chip, single_decode: bool) -> Tiling:
    token_bytes = shape.token_bytes(element_size)
    max_block_m = min(64, 32768 // element_size // shape.block_dv)
    block_m = max(min(next_power_of_2(num_queries_per_kv), max_block_m), 16)
    block_n = 64 if token_bytes <= 512 else 32 if token_bytes <= 1280 else 16
    if element_size > 2 or device.capability != 90:
        programs_per_sm = 3 if device.shared_bytes >= 160 << 10 else 2
        return Tiling(block_m, block_n, num_warps=4, num_stages=2, programs_per_sm=programs_per_sm)
    if single_decode:
        return _single_decode_tiling(token_bytes, shape.latent)
    if 512 < token_bytes <= 1024 and not shape.latent:
        return Tiling(block_m, block_n, num_warps=4, num_stages=2, programs_per_sm=3)
    if token_bytes > 512:
        return Tiling(block_m, block_n, num_warps=4, num_stages=3, programs_per_sm=2)
    if num_queries_per_kv == 1:
        return Tiling(block_m, block_n, num_warps=4, num_stages=2, programs_per_sm=4)
    # 64 rows reach Hopper's wgmma instructions, and let many requests share one read of their common prefix.
    return Tiling(64, block_n, num_warps=4, num_stages=3, programs_per_sm=2)


def _single_decode_tiling(token_bytes: int, latent: bool) -> Tiling:
    """For batch size 1 on Hopper, where a split is only a tile or two of keys. Wide heads take large tiles, so that
    fewer partial outputs are merged. Narrow ones keep shared memory small, which leaves L1 to the GEMVs around them.
    """
    if token_bytes <= 512:
        return Tiling(16, 64, num_warps=4, num_stages=2, programs_per_sm=4)
    if token_bytes <= 1024 and latent:
        return Tiling(16, 64, num_warps=8, num_stages=2, programs_per_sm=2)
    if token_bytes <= 1024:
        return Tiling(16, 64, num_warps=4, num_stages=1, programs_per_sm=2)
    return Tiling(16, 64 if token_bytes <= 2048 else 16, num_warps=8, num_stages=1, programs_per_sm=1)


class DecodeAttention:
    """One step's split-KV schedule, made once and used by every layer of the same shape.

    The first `chunk_bounds[0]` tokens are decodes, and `max_decodes` bounds that count. `common_prefixes`
    [3, at least max_decodes] gives for each decode the length of the prefix that it shares, and the first and the end
    of the adjacent decodes that share it. With a `window`, prefixes are not shared and earlier slots are never read.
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
        device = chip(rows.device)
        self._page_table = page_table
        self._chunk_bounds = chunk_bounds
        self._max_decodes = max_decodes
        self._shape = head_shape(head_dim, v_head_dim, latent)
        self._num_queries_per_kv = heads // kv_heads
        tiling = _tiling(self._shape, self._num_queries_per_kv, dtype.itemsize, device, single_decode=max_decodes == 1)
        self._tiling = tiling
        # A head block is the query heads of one KV head or, where those exceed BLOCK_M, a part of them.
        self._block_h = min(self._num_queries_per_kv, tiling.block_m)
        self._num_head_blocks = kv_heads * cdiv(self._num_queries_per_kv, tiling.block_m)
        self._num_splits = max(device.num_sms * tiling.programs_per_sm // self._num_head_blocks, 1)

        # Prefix segments are most numerous when tiles hold two tokens and every three requests share a prefix.
        max_segments = max_decodes + cdiv(2 * max_decodes, 3)
        self._segments = rows.new_empty((max_segments, _RECORD.value))
        self._splits = rows.new_empty((self._num_splits, _RECORD.value))
        self._merges = rows.new_empty((max_decodes, _RECORD.value))
        partials = (self._num_splits + max_segments, self._num_head_blocks, tiling.block_m)
        self._partial_out = rows.new_empty((*partials, v_head_dim), dtype=torch.float32)
        self._partial_lse = rows.new_empty(partials, dtype=torch.float32)
        _schedule_splits[(self._num_splits,)](
            segments=self._segments,
            splits=self._splits,
            merges=self._merges,
            rows=rows,
            positions=positions,
            chunk_bounds=chunk_bounds,
            common_prefixes=common_prefixes,
            prefixes_stride=common_prefixes.stride(0),
            WINDOW=window,
            TOKENS_PER_TILE=tiling.block_m // self._block_h,
            BLOCK_N=tiling.block_n,
            BLOCK_TOKENS=64 if max_decodes <= 64 else max(next_power_of_2(max_decodes), 512),
        )

    def run(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> None:
        """Fills the decodes' rows of `out` [tokens, heads, v_head_dim]."""
        tiling, shape = self._tiling, self._shape
        _decode_split_kv[(self._num_head_blocks, self._num_splits)](
            partial_out=self._partial_out,
            partial_lse=self._partial_lse,
            queries=queries,
            keys=keys,
            values=values,
            page_table=self._page_table,
            segments=self._segments,
            splits=self._splits,
            scale=scale,
            table_stride=self._page_table.stride(0),
            q_token_stride=queries.stride(0),
            q_head_stride=queries.stride(1),
            K_PAGE_STRIDE=keys.stride(0),
            K_HEAD_STRIDE=keys.stride(1),
            K_SLOT_STRIDE=keys.stride(2),
            V_PAGE_STRIDE=values.stride(0),
            V_HEAD_STRIDE=values.stride(1),
            V_SLOT_STRIDE=values.stride(2),
            NUM_QUERIES_PER_KV=self._num_queries_per_kv,
            BLOCK_H=self._block_h,
            PAGE_SIZE=keys.shape[2],
            SOFTCAP=softcap,
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            MAIN_DIM=shape.main_dim,
            BLOCK_DMAIN=shape.block_dmain,
            TAIL_DIM=shape.tail_dim,
            BLOCK_DTAIL=shape.block_dtail,
            V_HEAD_DIM=shape.v_head_dim,
            BLOCK_DV=shape.block_dv,
            LATENT=shape.latent,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            **pdl_options(out.device),
        )
        self._merge(out, sinks)

    def _merge(self, out: Tensor, sinks: Tensor | None) -> None:
        # The fewer the requests, the more partial outputs each of them has.
        if self._max_decodes <= 8:
            block_partials, num_warps = 64 if self._max_decodes == 1 else 32, 4
        elif 4 * self._max_decodes <= self._num_splits:
            block_partials, num_warps = 8, 1
        else:
            block_partials, num_warps = 4, 1
        num_heads = out.shape[1]
        block_d = min(self._shape.block_dv, 128)
        d_blocks = cdiv(self._shape.v_head_dim, block_d)
        # Beyond some 24 programs per SM, each program loops over several tokens.
        token_programs = min(self._max_decodes, cdiv(24 * chip(out.device).num_sms, num_heads * d_blocks))
        _merge_splits[(num_heads, token_programs, d_blocks)](
            out=out,
            partial_out=self._partial_out,
            partial_lse=self._partial_lse,
            merges=self._merges,
            sinks=sinks,
            chunk_bounds=self._chunk_bounds,
            NUM_QUERIES_PER_KV=self._num_queries_per_kv,
            BLOCK_H=self._block_h,
            NUM_HEAD_BLOCKS=self._num_head_blocks,
            BLOCK_M=self._tiling.block_m,
            V_HEAD_DIM=self._shape.v_head_dim,
            BLOCK_D=block_d,
            BLOCK_PARTIALS=block_partials,
            num_warps=num_warps,
            **pdl_options(out.device),
        )


@launchable
@triton.jit(do_not_specialize=["prefixes_stride"])
def _schedule_splits(
    segments: tl.tensor,
    splits: tl.tensor,
    merges: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    common_prefixes: tl.tensor,
    prefixes_stride: int,
    WINDOW: tl.constexpr,
    TOKENS_PER_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Every program works out the whole layout and writes its own split. Program 0 also writes the other tables."""
    split = tl.program_id(0)
    num_decodes = tl.load(chunk_bounds)
    token = tl.arange(0, BLOCK_TOKENS)
    is_decode = token < num_decodes
    kv_end = tl.load(positions + token, is_decode, -1) + 1
    prefix_len = tl.load(common_prefixes + token, is_decode & (WINDOW is None and TOKENS_PER_TILE > 1), 0)
    kv_start = prefix_len
    if WINDOW is not None:
        kv_start = tl.maximum(kv_end - WINDOW, 0)
    first_sharer = tl.load(common_prefixes + prefixes_stride + token, is_decode, 0)
    place_in_tile = (token - first_sharer) % TOKENS_PER_TILE
    leads_tile = (prefix_len > 0) & (place_in_tile == 0)

    # The requests' own segments come first, then the prefixes. Only a tile's first token adds to the cumulative sums,
    # so its other tokens get the same `prefix_end` and `prefix_segment`. Both `_end` vectors count blocks.
    own_blocks = tl.cdiv(kv_end - kv_start, BLOCK_N)
    own_end = tl.cumsum(own_blocks)
    prefix_blocks = tl.cdiv(prefix_len, BLOCK_N)
    prefix_end = tl.sum(own_blocks) + tl.cumsum(tl.where(leads_tile, prefix_blocks, 0))
    prefix_segment = num_decodes + tl.cumsum(leads_tile.to(tl.int32)) - 1
    total_blocks = tl.max(prefix_end)
    blocks_per_split = tl.maximum(tl.cdiv(total_blocks, tl.num_programs(0)), 1)

    # The split runs from the first segment that has not ended before it to the last one that begins before its end.
    split_start = split * blocks_per_split
    split_end = tl.minimum(split_start + blocks_per_split, total_blocks)
    ended = (is_decode & (own_end <= split_start)).to(tl.int32)
    ended += (leads_tile & (prefix_end <= split_start)).to(tl.int32)
    begun = (is_decode & (own_end - own_blocks < split_end)).to(tl.int32)
    begun += (leads_tile & (prefix_end - prefix_blocks < split_end)).to(tl.int32)
    tl.store(splits + split * _RECORD, split_start)
    tl.store(splits + split * _RECORD + 1, split_end)
    tl.store(splits + split * _RECORD + 2, tl.sum(ended))
    tl.store(splits + split * _RECORD + 3, tl.sum(begun))

    if split == 0:
        row = tl.load(rows + token, is_decode, 0)
        sharers_end = tl.load(common_prefixes + 2 * prefixes_stride + token, is_decode, 0)
        tile_tokens = tl.minimum(sharers_end - token, TOKENS_PER_TILE)
        _store_record(segments + token * _RECORD, (row, kv_start, kv_end, own_end - own_blocks, token, 1), is_decode)
        prefix_record = (row, 0, prefix_len, prefix_end - prefix_blocks, token, tile_tokens)
        _store_record(segments + prefix_segment * _RECORD, prefix_record, leads_tile)

        # A segment has one partial output for each split that it overlaps.
        own_split = (own_end - own_blocks) // blocks_per_split
        prefix_split = (prefix_end - prefix_blocks) // blocks_per_split
        own_partials = (own_end - 1) // blocks_per_split - own_split + 1
        prefix_partials = tl.where(prefix_len > 0, (prefix_end - 1) // blocks_per_split - prefix_split + 1, 0)
        merge_record = (own_split + token, own_partials, prefix_split + prefix_segment, prefix_partials, place_in_tile)
        _store_record(merges + token * _RECORD, merge_record, is_decode)


@triton.jit
def _store_record(record_ptrs: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(fields)):
        tl.store(record_ptrs + index, fields[index], mask)


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _decode_split_kv(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    segments: tl.tensor,
    splits: tl.tensor,
    scale: float,
    table_stride: int,
    q_token_stride: int,
    q_head_stride: int,
    K_PAGE_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    K_SLOT_STRIDE: tl.constexpr,
    V_PAGE_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    V_SLOT_STRIDE: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAIN_DIM: tl.constexpr,
    BLOCK_DMAIN: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    BLOCK_DTAIL: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    LATENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program serves one head block over one split. Its BLOCK_M rows are BLOCK_H heads of each token of a tile."""
    pdl_launch_dependents(PDL)
    head_block, split = tl.program_id(0), tl.program_id(1)
    head_blocks_per_kv = (NUM_QUERIES_PER_KV + BLOCK_H - 1) // BLOCK_H
    kv_head = head_block // head_blocks_per_kv
    offs_m = tl.arange(0, BLOCK_M)
    head_in_kv = head_block % head_blocks_per_kv * BLOCK_H + offs_m % BLOCK_H
    offs_d = tl.arange(0, BLOCK_DV)[None, :]

    split_record = splits + split * _RECORD
    split_start, split_end = tl.load(split_record), tl.load(split_record + 1)
    first_segment, end_segment = tl.load(split_record + 2), tl.load(split_record + 3)
    for segment in range(first_segment, end_segment):
        record = segments + segment * _RECORD
        first_key, first_block = tl.load(record + 1), tl.load(record + 3)
        origin = first_key - first_block * BLOCK_N  # Within this segment, block b starts at key origin + b * BLOCK_N.
        kv_start = tl.maximum(first_key, origin + split_start * BLOCK_N)
        kv_end = tl.minimum(tl.load(record + 2), origin + split_end * BLOCK_N)
        token = tl.load(record + 4) + offs_m // BLOCK_H
        mask_m = (offs_m // BLOCK_H < tl.load(record + 5)) & (head_in_kv < NUM_QUERIES_PER_KV)
        pages = page_table + tl.load(record) * table_stride
        cache = (
            keys + kv_head * K_HEAD_STRIDE,
            K_PAGE_STRIDE,
            K_SLOT_STRIDE,
            values + kv_head * V_HEAD_STRIDE,
            V_PAGE_STRIDE,
            V_SLOT_STRIDE,
        )
        kv_pos = kv_start + tl.arange(0, BLOCK_N)
        page_ids = load_page_ids(pages, kv_pos, kv_end, PAGE_SIZE)
        if PDL:  # The kernel before may not have written the newest key yet. L2 is coherent, so a prefetch is safe.
            k_ptrs, v_ptrs = kv_pointers(cache, page_ids, kv_pos, PAGE_SIZE)
            prefetch_rows(k_ptrs, MAIN_DIM + TAIL_DIM)
            if not LATENT:
                prefetch_rows(v_ptrs, V_HEAD_DIM)

        pdl_wait(PDL)
        q_ptrs = queries + token * q_token_stride + (kv_head * NUM_QUERIES_PER_KV + head_in_kv) * q_head_stride
        q = (
            load_rows(q_ptrs, mask_m, MAIN_DIM, BLOCK_DMAIN),
            load_rows(q_ptrs + MAIN_DIM, mask_m, TAIL_DIM, BLOCK_DTAIL),
        )
        state = initial_state(BLOCK_M, BLOCK_DV)
        for start_n in range(kv_start, kv_end, BLOCK_N):
            kv_pos = start_n + tl.arange(0, BLOCK_N)
            mask_n = kv_pos < kv_end
            state = attend_block(
                state,
                q,
                cache,
                page_ids,
                kv_pos,
                load_mask=mask_n,
                score_mask=mask_n[None, :],
                scale=scale,
                SOFTCAP=SOFTCAP,
                PAGE_SIZE=PAGE_SIZE,
                MAIN_DIM=MAIN_DIM,
                TAIL_DIM=TAIL_DIM,
                V_HEAD_DIM=V_HEAD_DIM,
                LATENT=LATENT,
            )
            page_ids = load_page_ids(pages, kv_pos + BLOCK_N, kv_end, PAGE_SIZE)

        acc, m_i, l_i = state
        partial_row = ((split + segment) * tl.num_programs(0) + head_block) * BLOCK_M + offs_m
        out_ptrs = partial_out + partial_row[:, None] * V_HEAD_DIM + offs_d
        tl.store(out_ptrs, acc / l_i[:, None], mask_m[:, None] & (offs_d < V_HEAD_DIM))
        tl.store(partial_lse + partial_row, m_i + tl.log2(l_i), mask_m)
    pdl_wait(PDL)  # Even a program with no work waits, or the next kernel could overtake the one before this.


@launchable
@triton.jit
def _merge_splits(
    out: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    merges: tl.tensor,
    sinks: tl.tensor,
    chunk_bounds: tl.tensor,
    NUM_QUERIES_PER_KV: tl.constexpr,
    BLOCK_H: tl.constexpr,
    NUM_HEAD_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Averages the partial outputs of one head, weighted by the softmax of their lse. A sink counts once, here."""
    pdl_launch_dependents(PDL)
    head = tl.program_id(0)
    head_blocks_per_kv: tl.constexpr = (NUM_QUERIES_PER_KV + BLOCK_H - 1) // BLOCK_H
    head_block = head // NUM_QUERIES_PER_KV * head_blocks_per_kv + head % NUM_QUERIES_PER_KV // BLOCK_H
    offs_d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    for token in range(tl.program_id(1), tl.load(chunk_bounds), tl.num_programs(1)):
        record = merges + token * _RECORD
        first_own, own_partials, first_prefix = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        num_partials = own_partials + tl.load(record + 3)
        row_in_tile = tl.load(record + 4) * BLOCK_H

        acc = tl.zeros((BLOCK_D,), tl.float32)
        m_i = tl.full((), INITIAL_MAX, tl.float32) if sinks is None else tl.load(sinks + head) * LOG2_E
        l_i = tl.full((), 0.0 if sinks is None else 1.0, tl.float32)
        pdl_wait(PDL)
        for start in range(0, num_partials, BLOCK_PARTIALS):
            index = start + tl.arange(0, BLOCK_PARTIALS)
            is_own = index < own_partials
            partial = tl.where(is_own, first_own + index, first_prefix + index - own_partials)
            partial_row = (partial * NUM_HEAD_BLOCKS + head_block) * BLOCK_M + tl.where(is_own, 0, row_in_tile)
            partial_row += head % NUM_QUERIES_PER_KV % BLOCK_H
            lse = tl.load(partial_lse + partial_row, index < num_partials, float("-inf"))
            partial_ptrs = partial_out + partial_row[:, None] * V_HEAD_DIM + offs_d
            outputs = tl.load(partial_ptrs, (index < num_partials)[:, None] & (offs_d < V_HEAD_DIM), 0.0)
            m_new = tl.maximum(m_i, tl.max(lse))
            p, alpha = tl.exp2(lse - m_new), tl.exp2(m_i - m_new)
            acc = acc * alpha + tl.sum(p[:, None] * outputs, 0)
            l_i = l_i * alpha + tl.sum(p)
            m_i = m_new
        tl.store(out + (token * tl.num_programs(0) + head) * V_HEAD_DIM + offs_d, acc / l_i, offs_d < V_HEAD_DIM)
    pdl_wait(PDL)  # Even a program with no work waits, or the next kernel could overtake the one before this.
