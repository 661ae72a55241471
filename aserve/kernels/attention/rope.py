"""Everything between the QKV projection and attention: QK norm, RoPE in NeoX style (by halves), and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)
from aserve.kernels.norm import reference_rms_norm

_BLOCK_ELEMENTS = 2048
_SINGLE_TOKEN_ELEMENTS = 512  # One token's time is all latency, so it is spread over more programs.


def rope_and_cache(
    qkv: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weights: Tensor | None,
    eps: float,
    kv_parts: int = 2,
    v_norm: bool = False,
    rope_offsets: Tensor | None = None,
    mrope_offsets: Tensor | None = None,
) -> Tensor:
    """Writes keys and values into `cache` [pages, 2, kv_heads, page_size, head_dim] and returns the queries.

    `cos_sin_cache` [positions, rotary_dim] holds each position's cosines, then its sines. Only the first rotary_dim
    elements of a head are rotated. `norm_weights` [2, head_dim] are those of the queries' and the keys' RMSNorm.

    `kv_parts` counts what follows the queries in `qkv`: 2 for keys and values, 1 if the values are the raw keys, and 0
    if another layer writes the cache. With `v_norm`, the values pass an RMSNorm without a weight.

    `positions` choose the cache's slots. For M-RoPE, the angles are those of the position plus `rope_offsets` [rows],
    plus `mrope_offsets` [tokens, rotary_dim / 2].
    """
    _, _, num_kv_heads, _, head_dim = cache.shape
    num_heads = qkv.shape[1] // head_dim - kv_parts * num_kv_heads
    queries = qkv.new_empty((qkv.shape[0], num_heads, head_dim))
    run = triton_rope_and_cache if qkv.is_cuda else reference_rope_and_cache
    run(
        queries,
        qkv,
        cache,
        page_table,
        rows,
        positions,
        cos_sin_cache,
        norm_weights,
        eps,
        kv_parts,
        v_norm,
        rope_offsets,
        mrope_offsets,
    )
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
    kv_parts: int = 2,
    v_norm: bool = False,
    rope_offsets: Tensor | None = None,
    mrope_offsets: Tensor | None = None,
) -> None:
    _, _, num_kv_heads, _, head_dim = cache.shape
    num_heads = queries.shape[1]
    heads = qkv.unflatten(1, (-1, head_dim))
    qk, values = heads[:, : num_heads + num_kv_heads].float(), heads[:, -num_kv_heads:]
    if norm_weights is not None:
        q, k = qk[:, :num_heads], qk[:, num_heads:]
        qk = torch.cat([reference_rms_norm(q, norm_weights[0], eps), reference_rms_norm(k, norm_weights[1], eps)], 1)
    rope_positions = positions if rope_offsets is None else positions + rope_offsets[rows]
    if mrope_offsets is None:
        cos_sin = cos_sin_cache[rope_positions]
    else:
        cos_sin = cos_sin_cache.gather(0, (rope_positions[:, None] + mrope_offsets).repeat(1, 2).long())
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    x1, x2, x_pass = qk.split([half, half, head_dim - 2 * half], dim=-1)
    rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, x_pass], dim=-1).to(qkv.dtype)
    queries.copy_(rotated[:, :num_heads])
    if v_norm:
        values = torch.rms_norm(values.float(), (head_dim,), None, eps).to(qkv.dtype)
    if kv_parts:
        reference_store(cache, page_table, rows, positions, torch.stack([rotated[:, num_heads:], values], dim=1))


def reference_store(cache: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor, kv: Tensor) -> None:
    """Writes `kv` [tokens, 2 (or 1 for MLA), kv_heads, head_dim]. Like the kernels, it saturates an FP8 cache."""
    if cache.dtype != kv.dtype:
        largest = torch.finfo(cache.dtype).max
        kv = kv.clamp(-largest, largest).to(cache.dtype)
    page_size = cache.shape[3]
    cache[page_table[rows, positions // page_size], :, :, positions % page_size] = kv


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
    kv_parts: int = 2,
    v_norm: bool = False,
    rope_offsets: Tensor | None = None,
    mrope_offsets: Tensor | None = None,
) -> None:
    num_tokens, num_heads, head_dim = queries.shape
    _, _, num_kv_heads, page_size, _ = cache.shape
    half_rotary = cos_sin_cache.shape[1] // 2
    num_kv_heads = num_kv_heads if kv_parts else 0
    # M-RoPE prefills keep one kernel variant: warm-up has no prefill of one token, so it would compile under traffic.
    block_elements = _SINGLE_TOKEN_ELEMENTS if num_tokens == 1 and mrope_offsets is None else _BLOCK_ELEMENTS
    block_h = max(block_elements // next_power_of_2(max(head_dim, 128)), 1)
    _rope_and_cache[(num_tokens, cdiv(num_heads + 2 * num_kv_heads, block_h))](
        queries=queries,
        qkv=qkv,
        cache=cache,
        page_table=page_table,
        rows=rows,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        norm_weights=norm_weights,
        rope_offsets=rope_offsets,
        mrope_offsets=mrope_offsets,
        eps=eps,
        table_stride=page_table.stride(0),
        QKV_STRIDE=qkv.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        PAGE_GAP=page_gap(cache),
        HALF_ROTARY=half_rotary,
        BLOCK_HALF=next_power_of_2(half_rotary),
        BLOCK_D=next_power_of_2(head_dim),
        BLOCK_H=block_h,
        V_IS_K=kv_parts == 1,
        V_NORM=v_norm,
        **pdl_options(qkv.device),
    )


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_cache(
    queries: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    norm_weights: tl.tensor,
    rope_offsets: tl.tensor,
    mrope_offsets: tl.tensor,
    eps: float,
    table_stride: int,
    QKV_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_GAP: tl.constexpr,
    HALF_ROTARY: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    V_IS_K: tl.constexpr,
    V_NORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program serves BLOCK_H heads of one token. `head` counts query heads, then key heads, then value heads."""
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs = tl.arange(0, BLOCK_HALF)[None, :]
    is_head = head < NUM_HEADS + 2 * NUM_KV_HEADS
    is_value = head >= NUM_HEADS + NUM_KV_HEADS
    mask = is_head & (offs < HALF_ROTARY)

    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
    rope_position = position
    if rope_offsets is not None:
        rope_position += tl.load(rope_offsets + tl.load(rows + token))
    if mrope_offsets is not None:
        rope_position = rope_position + tl.load(mrope_offsets + token * HALF_ROTARY + offs, offs < HALF_ROTARY, 0)
    cos = tl.load(cos_sin_cache + rope_position * 2 * HALF_ROTARY + offs, offs < HALF_ROTARY, 0.0)
    sin = tl.load(cos_sin_cache + rope_position * 2 * HALF_ROTARY + HALF_ROTARY + offs, offs < HALF_ROTARY, 0.0)
    qkv_ptrs = qkv + token * QKV_STRIDE + (head - is_value * NUM_KV_HEADS if V_IS_K else head) * HEAD_DIM
    q_ptrs = queries + (token * NUM_HEADS + head) * HEAD_DIM
    kv_ptrs = cache + ((page * 2 * NUM_KV_HEADS + head - NUM_HEADS) * PAGE_SIZE + position % PAGE_SIZE) * HEAD_DIM
    if PAGE_GAP:
        kv_ptrs += page * PAGE_GAP
    if norm_weights is not None:
        weight_ptrs = norm_weights + (head >= NUM_HEADS) * HEAD_DIM + offs
        weight1, weight2 = tl.load(weight_ptrs, mask, 0.0), tl.load(weight_ptrs + HALF_ROTARY, mask, 0.0)

    pdl_wait(PDL)
    raw1 = tl.load(qkv_ptrs + offs, mask, 0.0).to(tl.float32)
    raw2 = tl.load(qkv_ptrs + HALF_ROTARY + offs, mask, 0.0).to(tl.float32)
    x1, x2 = raw1, raw2
    if norm_weights is not None:
        squares = tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True)
        if 2 * HALF_ROTARY < HEAD_DIM:  # The norm spans the whole head, so it includes the part that is not rotated.
            offs_pass = 2 * HALF_ROTARY + tl.arange(0, BLOCK_D)[None, :]
            raw_pass = tl.load(qkv_ptrs + offs_pass, is_head & (offs_pass < HEAD_DIM), 0.0).to(tl.float32)
            squares += tl.sum(raw_pass * raw_pass, 1, keep_dims=True)
        rstd = tl.rsqrt(squares / HEAD_DIM + eps)
        x1, x2 = x1 * rstd * weight1, x2 * rstd * weight2
        if V_NORM:
            tl.static_assert(2 * HALF_ROTARY == HEAD_DIM)
            raw1, raw2 = raw1 * rstd, raw2 * rstd
    # Values are not rotated.
    out1 = tl.where(is_value, raw1, x1 * cos - x2 * sin)
    _store_heads(q_ptrs, kv_ptrs, offs, out1, head < NUM_HEADS, mask)
    offs2 = HALF_ROTARY + offs
    out2 = tl.where(is_value, raw2, x2 * cos + x1 * sin)
    _store_heads(q_ptrs, kv_ptrs, offs2, out2, head < NUM_HEADS, mask)
    if 2 * HALF_ROTARY < HEAD_DIM:
        offs_pass = 2 * HALF_ROTARY + tl.arange(0, BLOCK_D)[None, :]
        mask_pass = is_head & (offs_pass < HEAD_DIM)
        if norm_weights is None:
            out_pass = tl.load(qkv_ptrs + offs_pass, mask_pass)
        else:
            weight_pass = tl.load(norm_weights + (head >= NUM_HEADS) * HEAD_DIM + offs_pass, mask_pass, 0.0)
            out_pass = tl.where(is_value, raw_pass, raw_pass * rstd * weight_pass)
        _store_heads(q_ptrs, kv_ptrs, offs_pass, out_pass, head < NUM_HEADS, mask_pass)


@triton.jit
def _store_heads(
    q_ptrs: tl.tensor, kv_ptrs: tl.tensor, offs: tl.tensor, x: tl.tensor, is_query: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(q_ptrs + offs, x, mask & is_query)
    tl.store(kv_ptrs + offs, x, mask & ~is_query)
