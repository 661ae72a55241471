"""What latent attention does before and after attention itself.

A head's key is `w_uk[head] @ latent` followed by a rotary part that all heads share, and its value is
`w_uv[head] @ latent`. Absorbing the two matrices into the query and the result lets attention run on the latents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.rope import page_gap, reference_store
from aserve.kernels.launch import cdiv, custom_op, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.norm import reference_rms_norm

_FEW_TOKENS = 64  # Beyond this the products for each head go to cuBLAS.
_ROWS = tl.constexpr(16)
_KEY_OUTPUTS = 64
_VALUE_OUTPUTS = 16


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
    """Normalises and rotates `latents` into `cache` [pages, 1, 1, page size, width], and returns the rotated queries.

    With `w_uk` [heads, plain width, rank] the queries are absorbed. `interleaved` says that the inputs hold each
    rotary pair side by side; the results always hold halves.
    """
    tokens, heads, width = raw_queries.shape
    queries = raw_queries.new_empty((tokens, heads, width if w_uk is None else cache.shape[-1]))
    store = triton_mla_rope_and_cache if latents.is_cuda else reference_mla_rope_and_cache
    store(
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
    rotary = cos_sin_cache.shape[1]
    turned = torch.cat([raw_queries[..., -rotary:], latents[:, None, -rotary:]], dim=1).float()
    first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(latents.dtype)
    plain = raw_queries[..., :-rotary]
    if w_uk is not None:
        plain = (plain.transpose(0, 1) @ w_uk).transpose(0, 1)
    queries.copy_(torch.cat([plain, turned[:, :-1]], dim=-1))
    stored = torch.cat([reference_rms_norm(latents[:, :-rotary], norm_weight, eps), turned[:, -1]], dim=-1)
    reference_store(cache, page_table, rows, positions, stored[:, None, None])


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
    tokens, heads, width = raw_queries.shape
    rank, half = len(norm_weight), cos_sin_cache.shape[1] // 2
    plain = width - 2 * half
    products = 0
    if w_uk is None:
        queries.copy_(raw_queries)
    elif tokens > _FEW_TOKENS:
        torch.bmm(raw_queries[..., :plain].transpose(0, 1), w_uk, out=queries[..., :rank].transpose(0, 1))
    else:
        products = cdiv(tokens, _ROWS.value) * heads * cdiv(rank, _KEY_OUTPUTS)
    _store_latents[(tokens + products,)](
        *(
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
            tokens,
        ),
        *(page_table.stride(0), raw_queries.stride(0), latents.stride(0), 0 if w_uk is None else w_uk.stride(0)),
        *(
            heads,
            next_power_of_2(heads),
            queries.shape[2],
            plain,
            rank,
            next_power_of_2(rank),
            half,
            next_power_of_2(half),
        ),
        *(interleaved, cache.shape[3], _KEY_OUTPUTS, _depth_block(plain, latents)),
        PAGE_GAP=page_gap(cache),
        **pdl_options(latents.device),
    )


def expand_values(mixed: Tensor, w_uv: Tensor) -> Tensor:
    """From attention's [tokens, heads, rank] to [tokens, heads, value width]."""
    if not mixed.is_cuda:
        return reference_expand_values(mixed, w_uv)
    out = mixed.new_empty((*mixed.shape[:2], w_uv.shape[1]))
    triton_expand_values(out, mixed, w_uv)
    return out


def reference_expand_values(mixed: Tensor, w_uv: Tensor) -> Tensor:
    return (mixed.transpose(0, 1) @ w_uv.mT).transpose(0, 1)


@custom_op("out")
def triton_expand_values(out: Tensor, mixed: Tensor, w_uv: Tensor) -> None:
    tokens, (heads, width, rank) = out.shape[0], w_uv.shape
    if tokens > _FEW_TOKENS:
        torch.bmm(mixed.transpose(0, 1), w_uv.mT, out=out.transpose(0, 1))
        return
    _expand_values[(cdiv(tokens, _ROWS.value) * heads * cdiv(width, _VALUE_OUTPUTS),)](
        *(out, mixed.contiguous(), w_uv, tokens, w_uv.stride(0)),
        *(heads, rank, width, _VALUE_OUTPUTS, _depth_block(rank, mixed)),
        **pdl_options(out.device),
    )


def _depth_block(depth: int, x: Tensor) -> int:
    return max(min(next_power_of_2(depth), 512 if x.element_size() == 2 else 32), 16)


@triton.jit
def _project_head(
    program: tl.tensor,
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    tokens: int,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile of `out[token, head] = x[token, head] @ weight[head]`. Each tuple is a pointer and its strides."""
    blocks = (WIDTH + OUTPUTS - 1) // OUTPUTS
    head = program // blocks % HEADS
    token = program // blocks // HEADS * _ROWS + tl.arange(0, _ROWS)[:, None]
    output = program % blocks * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    column = tl.arange(0, BLOCK)
    weights = weight[0] + head * weight[1] + column[:, None] * weight[2] + output * weight[3]
    values = x[0] + token * x[1] + head * x[2] + column[None, :]
    tile = tl.load(weights, (column[:, None] < DEPTH) & (output < WIDTH), 0.0)
    pdl_wait(PDL)
    y = tl.dot(tl.load(values, (token < tokens) & (column[None, :] < DEPTH), 0.0), tile, input_precision="ieee")
    for start in range(BLOCK, DEPTH, BLOCK):
        inside = column < DEPTH - start
        more = tl.load(weights + start * weight[2], inside[:, None] & (output < WIDTH), 0.0)
        y = tl.dot(tl.load(values + start, (token < tokens) & inside[None, :], 0.0), more, y, input_precision="ieee")
    tl.store(out[0] + token * out[1] + head * out[2] + output, y, (token < tokens) & (output < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _expand_values(
    out: tl.tensor,
    mixed: tl.tensor,
    w_uv: tl.tensor,
    tokens: int,
    head_stride: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    target, x, weight = (out, HEADS * WIDTH, WIDTH), (mixed, HEADS * RANK, RANK), (w_uv, head_stride, 1, RANK)
    _project_head(tl.program_id(0), target, x, weight, tokens, HEADS, RANK, WIDTH, OUTPUTS, BLOCK, PDL)


@triton.jit
def _rotate(
    targets: tl.tensor,
    sources: tl.tensor,
    wanted: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    pair = tl.arange(0, cos.shape[1])[None, :]
    wanted &= pair < HALF
    first = tl.load(sources + (2 * pair if INTERLEAVED else pair), wanted, 0.0).to(tl.float32)
    second = tl.load(sources + (2 * pair + 1 if INTERLEAVED else HALF + pair), wanted, 0.0).to(tl.float32)
    tl.store(targets + pair, first * cos - second * sin, wanted)
    tl.store(targets + HALF + pair, second * cos + first * sin, wanted)


@triton.jit(do_not_specialize=["tokens", "table_stride"])
def _store_latents(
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
    tokens: int,
    table_stride: int,
    raw_stride: int,
    latent_stride: int,
    key_up_stride: int,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE_GAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs serve a token each. Any further ones absorb."""
    pdl_launch_dependents(PDL)
    if tl.program_id(0) < tokens:
        token = tl.program_id(0).to(tl.int64)
        position = tl.load(positions + token)
        page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
        slot = cache + (page * PAGE_SIZE + position % PAGE_SIZE) * (RANK + 2 * HALF)
        if PAGE_GAP:
            slot += page * PAGE_GAP
        pair = tl.arange(0, HALF_BLOCK)[None, :]
        cos = tl.load(cos_sin_cache + position * 2 * HALF + pair, pair < HALF, 0.0)
        sin = tl.load(cos_sin_cache + position * 2 * HALF + HALF + pair, pair < HALF, 0.0)
        column = tl.arange(0, RANK_BLOCK)
        norm_weights = tl.load(norm_weight + column, column < RANK, 0.0)

        pdl_wait(PDL)
        latent = tl.load(latents + token * latent_stride + column, column < RANK, 0.0).to(tl.float32)
        head = tl.arange(0, HEAD_BLOCK)[:, None]
        sources = raw_queries + token * raw_stride + head * (PLAIN + 2 * HALF) + PLAIN
        targets = queries + (token * HEADS + head) * WIDTH + (WIDTH - 2 * HALF)
        _rotate(targets, sources, head < HEADS, cos, sin, HALF, INTERLEAVED)
        _rotate(slot + RANK, latents + token * latent_stride + RANK, pair < HALF, cos, sin, HALF, INTERLEAVED)
        tl.store(slot + column, latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * norm_weights, column < RANK)
    elif w_uk is not None:
        out, x = (queries, HEADS * WIDTH, WIDTH), (raw_queries, raw_stride, PLAIN + 2 * HALF)
        weight = (w_uk, key_up_stride, RANK, 1)
        _project_head(tl.program_id(0) - tokens, out, x, weight, tokens, HEADS, PLAIN, RANK, OUTPUTS, BLOCK, PDL)
