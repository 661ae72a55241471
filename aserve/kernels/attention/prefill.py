"""Causal FlashAttention of prompt chunks over the paged cache.

Chunk bounds and positions are read on the device, so a launch can be captured. The query heads of one KV head are
packed into the M dimension (a row is one head of one token), so that they share each load of keys and values.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import (
    HeadShape,
    attend_block,
    head_shape,
    initial_state,
    load_page_ids,
    load_rows,
    sink_state,
)
from aserve.kernels.attention.prefill_hopper import hopper_prefill_attention, is_hopper_prefill_supported
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)


class Tiling(NamedTuple):
    block_m: int  # Query rows.
    block_n: int  # Keys.
    num_warps: int
    num_stages: int
    maxnreg: int | None = None  # Caps each thread's registers, so that two programs fit one SM.


_SATURATING_ROWS_PER_SM = 320  # A step with this many query rows keeps two programs busy on every SM.


@functools.cache
def _tiling(shape: HeadShape, element_size: int, device: Chip, saturated: bool) -> Tiling:
    token_bytes = shape.token_bytes(element_size)
    if element_size > 2 or device.shared_bytes < 160 << 10:
        if token_bytes > 512:
            return Tiling(16, 16, num_warps=4, num_stages=2 if token_bytes < 4096 else 1)
        return Tiling(64, 32, num_warps=4, num_stages=2)
    if device.capability != 90:
        block_m = 32 if shape.block_dv > 256 else 64
        block_n = 64 if token_bytes <= 512 else 32 if token_bytes < 2048 else 16
        return Tiling(block_m, block_n, num_warps=4, num_stages=2)
    if shape.block_dv > 256:
        return Tiling(64, 64 if shape.latent else 32, num_warps=8, num_stages=2)
    if shape.block_dv > 128:
        return Tiling(128, 64, num_warps=8, num_stages=3 if token_bytes <= 640 else 2)
    # The next three leave room for a second program on the SM, whose softmax overlaps the first one's matmuls.
    if token_bytes <= 256 or token_bytes > 512:
        return Tiling(64, 64, num_warps=4, num_stages=2)
    if token_bytes <= 320:
        return Tiling(128, 64, num_warps=8, num_stages=3, maxnreg=128)
    if saturated and not shape.tail_dim:
        return Tiling(128, 64, num_warps=8, num_stages=2, maxnreg=128)
    return Tiling(128, 128, num_warps=8, num_stages=3)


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
    sinks: Tensor | None = None,
    span_ends: Tensor | None = None,
) -> None:
    """Fills `out` [tokens, heads, v_head_dim] for the tokens of each chunk.

    Chunk i is the tokens from `chunk_bounds[i]` to `chunk_bounds[i + 1]`; unused bounds repeat the last one.
    Slots before the window of a chunk's first token are never read.
    With `span_ends` [tokens], a token also sees the later keys before that position, which must be in its chunk.
    """
    if not latent and sinks is None and span_ends is None and is_hopper_prefill_supported(queries, keys, values):
        hopper_prefill_attention(
            out,
            queries,
            keys,
            values,
            page_table=page_table,
            rows=rows,
            positions=positions,
            chunk_bounds=chunk_bounds,
            max_chunks=max_chunks,
            scale=scale,
            window=window,
            softcap=softcap,
        )
        return
    num_tokens, num_heads, head_dim = queries.shape
    _, num_kv_heads, page_size, v_head_dim = values.shape
    num_queries_per_kv = num_heads // num_kv_heads
    num_chunks = len(chunk_bounds) - 1
    shape = head_shape(head_dim, v_head_dim, latent)
    device = chip(queries.device)
    saturated = num_tokens * num_heads >= _SATURATING_ROWS_PER_SM * device.num_sms
    tiling = _tiling(shape, queries.element_size(), device, saturated)
    # A token's rows may straddle two tiles, so only the last tile of each chunk is partly filled.
    max_tiles = cdiv(num_tokens * num_queries_per_kv, tiling.block_m) + max_chunks - 1
    _prefill_attention[(max_tiles * num_kv_heads,)](
        out=out,
        queries=queries,
        keys=keys,
        values=values,
        sinks=sinks,
        page_table=page_table,
        rows=rows,
        positions=positions,
        chunk_bounds=chunk_bounds,
        span_ends=span_ends,
        scale=scale,
        table_stride=page_table.stride(0),
        q_token_stride=queries.stride(0),
        q_head_stride=queries.stride(1),
        K_PAGE_STRIDE=keys.stride(0),
        K_HEAD_STRIDE=keys.stride(1),
        K_SLOT_STRIDE=keys.stride(2),
        V_PAGE_STRIDE=values.stride(0),
        V_HEAD_STRIDE=values.stride(1),
        V_SLOT_STRIDE=values.stride(2),
        NUM_KV_HEADS=num_kv_heads,
        NUM_QUERIES_PER_KV=num_queries_per_kv,
        PAGE_SIZE=page_size,
        WINDOW=window,
        SOFTCAP=softcap,
        NUM_CHUNKS=num_chunks,
        BLOCK_CHUNKS=next_power_of_2(num_chunks),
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
        maxnreg=tiling.maxnreg,
        **pdl_options(queries.device),
    )


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _prefill_attention(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    span_ends: tl.tensor,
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
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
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
    """One program computes BLOCK_M query rows of one chunk and one KV head."""
    pdl_launch_dependents(PDL)
    kv_head = tl.program_id(0) % NUM_KV_HEADS

    # Find this program's chunk, and its tile within that chunk.
    chunk = tl.arange(0, BLOCK_CHUNKS)
    chunk_starts = tl.load(chunk_bounds + chunk, chunk < NUM_CHUNKS, 0)
    chunk_ends = tl.load(chunk_bounds + chunk + 1, chunk < NUM_CHUNKS, 0)
    tiles_per_chunk = tl.cdiv((chunk_ends - chunk_starts) * NUM_QUERIES_PER_KV, BLOCK_M)
    # Tiles are taken in reverse: late ones see the most keys, so they should start first.
    tile = tl.sum(tiles_per_chunk) - 1 - tl.program_id(0) // NUM_KV_HEADS
    pdl_wait(PDL)
    if tile < 0:
        return
    is_earlier_chunk = tl.cumsum(tiles_per_chunk) <= tile
    tile -= tl.sum(tl.where(is_earlier_chunk, tiles_per_chunk, 0))
    q_start = tl.load(chunk_bounds + tl.sum(is_earlier_chunk.to(tl.int32)))
    q_len = tl.load(chunk_bounds + tl.sum(is_earlier_chunk.to(tl.int32)) + 1) - q_start

    offs_m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offs_m < q_len * NUM_QUERIES_PER_KV
    token = (q_start + offs_m // NUM_QUERIES_PER_KV).to(tl.int64)
    head = kv_head * NUM_QUERIES_PER_KV + offs_m % NUM_QUERIES_PER_KV
    q_ptrs = queries + token * q_token_stride + head.to(tl.int64) * q_head_stride
    q = (
        load_rows(q_ptrs, mask_m, MAIN_DIM, BLOCK_DMAIN),
        load_rows(q_ptrs + MAIN_DIM, mask_m, TAIL_DIM, BLOCK_DTAIL),
    )
    pages = page_table + tl.load(rows + q_start) * table_stride
    cache = (
        keys + kv_head * K_HEAD_STRIDE,
        K_PAGE_STRIDE,
        K_SLOT_STRIDE,
        values + kv_head * V_HEAD_STRIDE,
        V_PAGE_STRIDE,
        V_SLOT_STRIDE,
    )

    context_len = tl.load(positions + q_start)
    q_pos = context_len + offs_m // NUM_QUERIES_PER_KV
    first_q_pos = context_len + tile * BLOCK_M // NUM_QUERIES_PER_KV
    kv_end = context_len + tl.minimum(tl.cdiv((tile + 1) * BLOCK_M, NUM_QUERIES_PER_KV), q_len)
    last_kv_pos = q_pos
    if span_ends is not None:
        span_end = tl.load(span_ends + token, mask_m, 0)
        last_kv_pos = tl.maximum(q_pos, span_end - 1)
        kv_end = tl.maximum(kv_end, tl.max(span_end))
    # Every row sees all keys from `unmasked_start` to `unmasked_end`. The blocks before them need the window's mask,
    # and the blocks after them the causal mask.
    unmasked_end = (first_q_pos + 1) // BLOCK_N * BLOCK_N
    kv_start = 0
    unmasked_start = 0
    if WINDOW is not None:
        kv_start = tl.maximum(first_q_pos - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
        unmasked_start = tl.minimum(tl.cdiv(tl.maximum(kv_end - WINDOW, 0), BLOCK_N) * BLOCK_N, unmasked_end)

    state = initial_state(BLOCK_M, BLOCK_DV) if sinks is None else sink_state(tl.load(sinks + head), BLOCK_DV)
    load_all = tl.full((BLOCK_N,), True, tl.int1)
    page_ids = load_page_ids(pages, unmasked_start + tl.arange(0, BLOCK_N), kv_end, PAGE_SIZE)
    for start_n in range(unmasked_start, unmasked_end, BLOCK_N):
        kv_pos = tl.multiple_of(start_n, BLOCK_N) + tl.arange(0, BLOCK_N)
        state = attend_block(
            state,
            q,
            cache,
            page_ids,
            kv_pos,
            load_mask=load_all,
            score_mask=None,
            scale=scale,
            SOFTCAP=SOFTCAP,
            PAGE_SIZE=PAGE_SIZE,
            MAIN_DIM=MAIN_DIM,
            TAIL_DIM=TAIL_DIM,
            V_HEAD_DIM=V_HEAD_DIM,
            LATENT=LATENT,
        )
        page_ids = load_page_ids(pages, kv_pos + BLOCK_N, kv_end, PAGE_SIZE)

    # One loop serves the masked blocks on both sides, by jumping over the unmasked ones.
    unmasked_len = unmasked_end - unmasked_start
    for start_n in tl.range(kv_start, kv_end - unmasked_len, BLOCK_N, num_stages=1):
        block_start = tl.where(start_n < unmasked_start, start_n, start_n + unmasked_len)
        kv_pos = tl.multiple_of(block_start, BLOCK_N) + tl.arange(0, BLOCK_N)
        page_ids = load_page_ids(pages, kv_pos, kv_end, PAGE_SIZE)
        load_mask = kv_pos < kv_end
        score_mask = kv_pos[None, :] <= last_kv_pos[:, None]
        if WINDOW is not None:
            # Pages before the window may have been freed and hold NaN, which a weight of zero would not cancel.
            load_mask &= kv_pos > first_q_pos - WINDOW
            score_mask &= kv_pos[None, :] > q_pos[:, None] - WINDOW
        state = attend_block(
            state,
            q,
            cache,
            page_ids,
            kv_pos,
            load_mask=load_mask,
            score_mask=score_mask,
            scale=scale,
            SOFTCAP=SOFTCAP,
            PAGE_SIZE=PAGE_SIZE,
            MAIN_DIM=MAIN_DIM,
            TAIL_DIM=TAIL_DIM,
            V_HEAD_DIM=V_HEAD_DIM,
            LATENT=LATENT,
        )

    acc, _, l_i = state
    offs_d = tl.arange(0, BLOCK_DV)[None, :]
    out_ptrs = out + (token * NUM_KV_HEADS * NUM_QUERIES_PER_KV + head)[:, None] * V_HEAD_DIM + offs_d
    acc *= (1.0 / tl.where(mask_m, l_i, 1.0))[:, None]
    tl.store(out_ptrs, acc, mask_m[:, None] & (offs_d < V_HEAD_DIM))
