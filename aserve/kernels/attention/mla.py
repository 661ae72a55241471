"""What multi-head latent attention (MLA) does before and after attention itself.

A head's key is `w_uk[head] @ latent` (the "nope" part) followed by a RoPE part that all heads share, and its value is
`w_uv[head] @ latent`. Absorbing the two matrices into the query and the output lets attention run on the latents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.rope import page_gap, reference_store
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

_MAX_TRITON_TOKENS = 64  # With more tokens, the per-head matmuls go to cuBLAS.
_BLOCK_M = tl.constexpr(16)
_ABSORB_BLOCK_N = 64
_EXPAND_BLOCK_N = 16


def mla_rope_and_cache(
    raw_queries: Tensor,
    latents: Tensor,
    w_uk: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    """Normalizes and rotates `latents` into the cache, and returns the rotated queries.

    `raw_queries` is [tokens, heads, nope_dim + rope_dim], `latents` [tokens, kv_lora_rank + rope_dim], and `cache`
    [pages, 1, 1, page_size, kv_lora_rank + rope_dim]. With `w_uk` [heads, nope_dim, kv_lora_rank] the queries are
    absorbed. `interleaved` says that the inputs hold each rotary pair side by side; the results always hold halves.
    """
    num_tokens, num_heads, head_dim = raw_queries.shape
    queries = raw_queries.new_empty((num_tokens, num_heads, head_dim if w_uk is None else cache.shape[-1]))
    run = triton_mla_rope_and_cache if latents.is_cuda else reference_mla_rope_and_cache
    run(
        queries,
        raw_queries,
        latents,
        w_uk,
        cache,
        page_table,
        rows,
        positions,
        cos_sin_cache,
        norm_weight,
        eps,
        interleaved,
    )
    return queries


def reference_mla_rope_and_cache(
    queries: Tensor,
    raw_queries: Tensor,
    latents: Tensor,
    w_uk: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    rope_dim = cos_sin_cache.shape[1]
    # The shared key is rotated along with the queries, as one more head.
    x = torch.cat([raw_queries[..., -rope_dim:], latents[:, None, -rope_dim:]], dim=1)
    rotated = reference_rotate(x, cos_sin_cache[positions], interleaved)
    q_pe, k_pe = rotated[:, :-1], rotated[:, -1]
    q_nope = raw_queries[..., :-rope_dim]
    if w_uk is not None:
        q_nope = (q_nope.transpose(0, 1) @ w_uk).transpose(0, 1)
    queries.copy_(torch.cat([q_nope, q_pe], dim=-1))
    kv = torch.cat([reference_rms_norm(latents[:, :-rope_dim], norm_weight, eps), k_pe], dim=-1)
    reference_store(cache, page_table, rows, positions, kv[:, None, None])


def reference_rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is [tokens, heads, rope_dim], and `cos_sin` [tokens, rope_dim]."""
    x1, x2 = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1).to(x.dtype)


@custom_op("queries", "cache")
def triton_mla_rope_and_cache(
    queries: Tensor,
    raw_queries: Tensor,
    latents: Tensor,
    w_uk: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    norm_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    num_tokens, num_heads, head_dim = raw_queries.shape
    kv_lora_rank, half_rope = len(norm_weight), cos_sin_cache.shape[1] // 2
    nope_dim = head_dim - 2 * half_rope
    absorb_programs = 0
    if w_uk is None:
        queries.copy_(raw_queries)
    elif num_tokens > _MAX_TRITON_TOKENS:
        torch.bmm(raw_queries[..., :nope_dim].transpose(0, 1), w_uk, out=queries[..., :kv_lora_rank].transpose(0, 1))
    else:
        absorb_programs = cdiv(num_tokens, _BLOCK_M.value) * num_heads * cdiv(kv_lora_rank, _ABSORB_BLOCK_N)
    _mla_rope_and_cache[(num_tokens + absorb_programs,)](
        queries=queries,
        raw_queries=raw_queries,
        latents=latents,
        w_uk=w_uk,
        cache=cache,
        page_table=page_table,
        rows=rows,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        norm_weight=norm_weight,
        eps=eps,
        num_tokens=num_tokens,
        table_stride=page_table.stride(0),
        raw_q_stride=raw_queries.stride(0),
        latent_stride=latents.stride(0),
        w_uk_stride=0 if w_uk is None else w_uk.stride(0),
        NUM_HEADS=num_heads,
        BLOCK_H=next_power_of_2(num_heads),
        Q_HEAD_DIM=queries.shape[2],
        NOPE_DIM=nope_dim,
        KV_LORA_RANK=kv_lora_rank,
        BLOCK_RANK=next_power_of_2(kv_lora_rank),
        HALF_ROPE=half_rope,
        BLOCK_HALF=next_power_of_2(half_rope),
        INTERLEAVED=interleaved,
        PAGE_SIZE=cache.shape[3],
        PAGE_GAP=page_gap(cache),
        BLOCK_N=_ABSORB_BLOCK_N,
        BLOCK_K=_block_k(nope_dim, latents.element_size()),
        **pdl_options(latents.device),
    )


def expand_values(mixed: Tensor, w_uv: Tensor) -> Tensor:
    """From attention's output `mixed` [tokens, heads, kv_lora_rank] to [tokens, heads, v_head_dim]."""
    if not mixed.is_cuda:
        return reference_expand_values(mixed, w_uv)
    out = mixed.new_empty((*mixed.shape[:2], w_uv.shape[1]))
    triton_expand_values(out, mixed, w_uv)
    return out


def reference_expand_values(attn_out: Tensor, w_uv: Tensor) -> Tensor:
    return (attn_out.transpose(0, 1) @ w_uv.mT).transpose(0, 1)


@custom_op("out")
def triton_expand_values(out: Tensor, attn_out: Tensor, w_uv: Tensor) -> None:
    num_tokens = out.shape[0]
    num_heads, v_head_dim, kv_lora_rank = w_uv.shape
    if num_tokens > _MAX_TRITON_TOKENS:
        torch.bmm(attn_out.transpose(0, 1), w_uv.mT, out=out.transpose(0, 1))
        return
    _expand_values[(cdiv(num_tokens, _BLOCK_M.value) * num_heads * cdiv(v_head_dim, _EXPAND_BLOCK_N),)](
        out=out,
        attn_out=attn_out.contiguous(),
        w_uv=w_uv,
        num_tokens=num_tokens,
        w_uv_stride=w_uv.stride(0),
        NUM_HEADS=num_heads,
        KV_LORA_RANK=kv_lora_rank,
        V_HEAD_DIM=v_head_dim,
        BLOCK_N=_EXPAND_BLOCK_N,
        BLOCK_K=_block_k(kv_lora_rank, attn_out.element_size()),
        num_warps=2,
        **pdl_options(out.device),
    )


def _block_k(K: int, element_size: int) -> int:
    largest = 512 if element_size == 2 else 32
    return max(min(next_power_of_2(K), largest), 16)


@triton.jit
def _per_head_matmul(
    program: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    num_tokens: int,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    NUM_HEADS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile of `out[token, head] = x[token, head] @ weight[head]`, where `weight` is [heads, K, N]."""
    out_token_stride, out_head_stride = out_strides
    x_token_stride, x_head_stride = x_strides
    w_head_stride, w_k_stride, w_n_stride = weight_strides
    n_blocks = (N + BLOCK_N - 1) // BLOCK_N
    head = program // n_blocks % NUM_HEADS
    token = program // n_blocks // NUM_HEADS * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    offs_n = program % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offs_k = tl.arange(0, BLOCK_K)
    w_ptrs = weight + head * w_head_stride + offs_k[:, None] * w_k_stride + offs_n * w_n_stride
    x_ptrs = x + token * x_token_stride + head * x_head_stride + offs_k[None, :]
    first_w_tile = tl.load(w_ptrs, (offs_k[:, None] < K) & (offs_n < N), 0.0)
    pdl_wait(PDL)
    first_x_tile = tl.load(x_ptrs, (token < num_tokens) & (offs_k[None, :] < K), 0.0)
    acc = tl.dot(first_x_tile, first_w_tile, input_precision="ieee")
    for start_k in range(BLOCK_K, K, BLOCK_K):
        mask_k = offs_k < K - start_k
        w_tile = tl.load(w_ptrs + start_k * w_k_stride, mask_k[:, None] & (offs_n < N), 0.0)
        x_tile = tl.load(x_ptrs + start_k, (token < num_tokens) & mask_k[None, :], 0.0)
        acc = tl.dot(x_tile, w_tile, acc, input_precision="ieee")
    tl.store(out + token * out_token_stride + head * out_head_stride + offs_n, acc, (token < num_tokens) & (offs_n < N))


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _expand_values(
    out: tl.tensor,
    attn_out: tl.tensor,
    w_uv: tl.tensor,
    num_tokens: int,
    w_uv_stride: int,
    NUM_HEADS: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    _per_head_matmul(
        program=tl.program_id(0),
        out=out,
        x=attn_out,
        weight=w_uv,
        num_tokens=num_tokens,
        out_strides=(NUM_HEADS * V_HEAD_DIM, V_HEAD_DIM),
        x_strides=(NUM_HEADS * KV_LORA_RANK, KV_LORA_RANK),
        weight_strides=(w_uv_stride, 1, KV_LORA_RANK),
        NUM_HEADS=NUM_HEADS,
        N=V_HEAD_DIM,
        K=KV_LORA_RANK,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
        PDL=PDL,
    )


@triton.jit
def rotate(
    out_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    mask: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF_ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    pair = tl.arange(0, cos.shape[1])[None, :]
    mask &= pair < HALF_ROPE
    x1 = tl.load(x_ptrs + (2 * pair if INTERLEAVED else pair), mask, 0.0).to(tl.float32)
    x2 = tl.load(x_ptrs + (2 * pair + 1 if INTERLEAVED else HALF_ROPE + pair), mask, 0.0).to(tl.float32)
    tl.store(out_ptrs + pair, x1 * cos - x2 * sin, mask)
    tl.store(out_ptrs + HALF_ROPE + pair, x2 * cos + x1 * sin, mask)


@launchable
@triton.jit(do_not_specialize=["num_tokens", "table_stride"])
def _mla_rope_and_cache(
    queries: tl.tensor,
    raw_queries: tl.tensor,
    latents: tl.tensor,
    w_uk: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    num_tokens: int,
    table_stride: int,
    raw_q_stride: int,
    latent_stride: int,
    w_uk_stride: int,
    NUM_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    Q_HEAD_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    HALF_ROPE: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_GAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Two jobs share one launch. The first `num_tokens` programs each rotate and cache one token.

    Any further programs each compute one tile of the absorbed queries, `q_nope @ w_uk`.
    """
    pdl_launch_dependents(PDL)
    if tl.program_id(0) < num_tokens:
        token = tl.program_id(0).to(tl.int64)
        position = tl.load(positions + token)
        page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
        slot = cache + (page * PAGE_SIZE + position % PAGE_SIZE) * (KV_LORA_RANK + 2 * HALF_ROPE)
        if PAGE_GAP:
            slot += page * PAGE_GAP
        pair = tl.arange(0, BLOCK_HALF)[None, :]
        cos = tl.load(cos_sin_cache + position * 2 * HALF_ROPE + pair, pair < HALF_ROPE, 0.0)
        sin = tl.load(cos_sin_cache + position * 2 * HALF_ROPE + HALF_ROPE + pair, pair < HALF_ROPE, 0.0)
        offs = tl.arange(0, BLOCK_RANK)
        weight = tl.load(norm_weight + offs, offs < KV_LORA_RANK, 0.0)

        pdl_wait(PDL)
        latent = tl.load(latents + token * latent_stride + offs, offs < KV_LORA_RANK, 0.0).to(tl.float32)
        head = tl.arange(0, BLOCK_H)[:, None]
        raw_q_pe = raw_queries + token * raw_q_stride + head * (NOPE_DIM + 2 * HALF_ROPE) + NOPE_DIM
        q_pe = queries + (token * NUM_HEADS + head) * Q_HEAD_DIM + (Q_HEAD_DIM - 2 * HALF_ROPE)
        rotate(q_pe, raw_q_pe, head < NUM_HEADS, cos, sin, HALF_ROPE, INTERLEAVED)
        k_pe = slot + KV_LORA_RANK
        raw_k_pe = latents + token * latent_stride + KV_LORA_RANK
        rotate(k_pe, raw_k_pe, pair < HALF_ROPE, cos, sin, HALF_ROPE, INTERLEAVED)
        latent_ptrs = slot + offs
        rstd = tl.rsqrt(tl.sum(latent * latent) / KV_LORA_RANK + eps)
        tl.store(latent_ptrs, latent * rstd * weight, offs < KV_LORA_RANK)
    elif w_uk is not None:
        _per_head_matmul(
            program=tl.program_id(0) - num_tokens,
            out=queries,
            x=raw_queries,
            weight=w_uk,
            num_tokens=num_tokens,
            out_strides=(NUM_HEADS * Q_HEAD_DIM, Q_HEAD_DIM),
            x_strides=(raw_q_stride, NOPE_DIM + 2 * HALF_ROPE),
            weight_strides=(w_uk_stride, KV_LORA_RANK, 1),
            NUM_HEADS=NUM_HEADS,
            N=KV_LORA_RANK,
            K=NOPE_DIM,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            PDL=PDL,
        )
