"""What latent attention does before and after attention itself.

A head's key is `key_up[head] @ latent` followed by a rotary part that all heads share, and its value is
`value_up[head] @ latent`. Absorbing the two matrices into the query and the result lets attention run on the latents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.rope import reference_store
from aserve.kernels.launch import await_inputs, ceil_div, chained, opaque, power_of_two, release_next
from aserve.kernels.norm import reference_rms_norm

_FEW_TOKENS = 64  # Beyond this the products for each head go to cuBLAS.
_ROWS = tl.constexpr(16)
_KEY_OUTPUTS = 64
_VALUE_OUTPUTS = 16


def store_latents(
    raw_queries: Tensor,
    latents: Tensor,
    key_up: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    angles: Tensor,
    gain: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    """Normalises and rotates `latents` into `cache` [pages, 1, 1, page size, width], and returns the rotated queries.

    With `key_up` [heads, plain width, rank] the queries are absorbed. `interleaved` says that the inputs hold each
    rotary pair side by side; the results always hold halves.
    """
    tokens, heads, width = raw_queries.shape
    queries = raw_queries.new_empty((tokens, heads, width if key_up is None else cache.shape[-1]))
    store = triton_store_latents if latents.is_cuda else reference_store_latents
    store(queries, raw_queries, latents, key_up, cache, page_table, rows, positions, angles, gain, eps, interleaved)
    return queries


def reference_store_latents(
    queries: Tensor,
    raw_queries: Tensor,
    latents: Tensor,
    key_up: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    angles: Tensor,
    gain: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    rotary = angles.shape[1]
    turned = torch.cat([raw_queries[..., -rotary:], latents[:, None, -rotary:]], dim=1).float()
    first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(latents.dtype)
    plain = raw_queries[..., :-rotary]
    if key_up is not None:
        plain = (plain.transpose(0, 1) @ key_up).transpose(0, 1)
    queries.copy_(torch.cat([plain, turned[:, :-1]], dim=-1))
    stored = torch.cat([reference_rms_norm(latents[:, :-rotary], gain, eps), turned[:, -1]], dim=-1)
    reference_store(cache, page_table, rows, positions, stored[:, None, None])


@opaque("queries", "cache")
def triton_store_latents(
    queries: Tensor,
    raw_queries: Tensor,
    latents: Tensor,
    key_up: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    angles: Tensor,
    gain: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    tokens, heads, width = raw_queries.shape
    rank, half = len(gain), angles.shape[1] // 2
    plain = width - 2 * half
    products = 0
    if key_up is None:
        queries.copy_(raw_queries)
    elif tokens > _FEW_TOKENS:
        torch.bmm(raw_queries[..., :plain].transpose(0, 1), key_up, out=queries[..., :rank].transpose(0, 1))
    else:
        products = ceil_div(tokens, _ROWS.value) * heads * ceil_div(rank, _KEY_OUTPUTS)
    _store_latents[(tokens + products,)](
        *(queries, raw_queries, latents, key_up, cache, page_table, rows, positions, angles, gain, eps, tokens),
        *(page_table.stride(0), raw_queries.stride(0), latents.stride(0), 0 if key_up is None else key_up.stride(0)),
        *(heads, power_of_two(heads), queries.shape[2], plain, rank, power_of_two(rank), half, power_of_two(half)),
        *(interleaved, cache.shape[3], _KEY_OUTPUTS, _depth_block(plain, latents)),
        **chained(latents.device),
    )


def expand_values(mixed: Tensor, value_up: Tensor) -> Tensor:
    """From attention's [tokens, heads, rank] to [tokens, heads, value width]."""
    if not mixed.is_cuda:
        return reference_expand_values(mixed, value_up)
    out = mixed.new_empty((*mixed.shape[:2], value_up.shape[1]))
    triton_expand_values(out, mixed, value_up)
    return out


def reference_expand_values(mixed: Tensor, value_up: Tensor) -> Tensor:
    return (mixed.transpose(0, 1) @ value_up.mT).transpose(0, 1)


@opaque("out")
def triton_expand_values(out: Tensor, mixed: Tensor, value_up: Tensor) -> None:
    tokens, (heads, width, rank) = out.shape[0], value_up.shape
    if tokens > _FEW_TOKENS:
        torch.bmm(mixed.transpose(0, 1), value_up.mT, out=out.transpose(0, 1))
        return
    _expand_values[(ceil_div(tokens, _ROWS.value) * heads * ceil_div(width, _VALUE_OUTPUTS),)](
        *(out, mixed.contiguous(), value_up, tokens, value_up.stride(0)),
        *(heads, rank, width, _VALUE_OUTPUTS, _depth_block(rank, mixed)),
        **chained(out.device),
    )


def _depth_block(depth: int, x: Tensor) -> int:
    return max(min(power_of_two(depth), 512 if x.element_size() == 2 else 32), 16)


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
    CHAINED: tl.constexpr,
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
    await_inputs(CHAINED)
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
    value_up: tl.tensor,
    tokens: int,
    head_stride: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    target, x, weight = (out, HEADS * WIDTH, WIDTH), (mixed, HEADS * RANK, RANK), (value_up, head_stride, 1, RANK)
    _project_head(tl.program_id(0), target, x, weight, tokens, HEADS, RANK, WIDTH, OUTPUTS, BLOCK, CHAINED)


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
    key_up: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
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
    CHAINED: tl.constexpr,
) -> None:
    """The first programs serve a token each. Any further ones absorb."""
    release_next(CHAINED)
    if tl.program_id(0) < tokens:
        token = tl.program_id(0).to(tl.int64)
        position = tl.load(positions + token)
        page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
        slot = cache + (page * PAGE_SIZE + position % PAGE_SIZE) * (RANK + 2 * HALF)
        pair = tl.arange(0, HALF_BLOCK)[None, :]
        cos = tl.load(angles + position * 2 * HALF + pair, pair < HALF, 0.0)
        sin = tl.load(angles + position * 2 * HALF + HALF + pair, pair < HALF, 0.0)
        column = tl.arange(0, RANK_BLOCK)
        gains = tl.load(gain + column, column < RANK, 0.0)

        await_inputs(CHAINED)
        latent = tl.load(latents + token * latent_stride + column, column < RANK, 0.0).to(tl.float32)
        head = tl.arange(0, HEAD_BLOCK)[:, None]
        sources = raw_queries + token * raw_stride + head * (PLAIN + 2 * HALF) + PLAIN
        targets = queries + (token * HEADS + head) * WIDTH + (WIDTH - 2 * HALF)
        _rotate(targets, sources, head < HEADS, cos, sin, HALF, INTERLEAVED)
        _rotate(slot + RANK, latents + token * latent_stride + RANK, pair < HALF, cos, sin, HALF, INTERLEAVED)
        tl.store(slot + column, latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * gains, column < RANK)
    elif key_up is not None:
        out, x = (queries, HEADS * WIDTH, WIDTH), (raw_queries, raw_stride, PLAIN + 2 * HALF)
        weight = (key_up, key_up_stride, RANK, 1)
        _project_head(tl.program_id(0) - tokens, out, x, weight, tokens, HEADS, PLAIN, RANK, OUTPUTS, BLOCK, CHAINED)
