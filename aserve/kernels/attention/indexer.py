"""DeepSeek's lightning indexer, which picks the keys that a token's sparse attention reads.

A key scores `sum(weights[head] * relu(queries[head] @ key))`. All heads share one key, which is cached for each token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.mla import reference_rotate, rotate
from aserve.kernels.attention.online_softmax import load_page_ids, load_rows
from aserve.kernels.attention.rope import reference_store
from aserve.kernels.launch import cdiv, chip, custom_op, launchable, next_power_of_2

SCORES_BYTES = 512 << 20  # Scores are [tokens, context], so a long step selects for a slice of its tokens at a time.
_MAX_PAIRS = 1 << 18  # Query-key pairs per head in one product of the torch form.
_SELECT_BLOCK = 2048


def indexer_rope_and_cache(
    raw_queries: Tensor,
    keys: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    interleaved: bool,
) -> Tensor:
    """Rotates the start of `keys` [tokens, dim] into `cache` [pages, 1, 1, page_size, dim].

    Returns `raw_queries` [tokens, heads, dim], rotated likewise.
    """
    queries = raw_queries.new_empty(raw_queries.shape)
    run = triton_indexer_rope_and_cache if keys.is_cuda else reference_indexer_rope_and_cache
    run(queries, raw_queries, keys, cache, page_table, rows, positions, cos_sin_cache, interleaved)
    return queries


def reference_indexer_rope_and_cache(
    queries: Tensor,
    raw_queries: Tensor,
    keys: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    interleaved: bool,
) -> None:
    rope_dim, both = cos_sin_cache.shape[1], torch.cat([raw_queries, keys[:, None]], dim=1)
    rotated = reference_rotate(both[..., :rope_dim], cos_sin_cache[positions], interleaved)
    both = torch.cat([rotated, both[..., rope_dim:]], dim=-1)
    queries.copy_(both[:, :-1])
    reference_store(cache, page_table, rows, positions, both[:, None, -1:])


@custom_op("queries", "cache")
def triton_indexer_rope_and_cache(
    queries: Tensor,
    raw_queries: Tensor,
    keys: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    interleaved: bool,
) -> None:
    num_tokens, num_heads, head_dim = queries.shape
    half_rope = cos_sin_cache.shape[1] // 2
    _indexer_rope_and_cache[(num_tokens,)](
        queries=queries,
        raw_queries=raw_queries.contiguous(),
        keys=keys.contiguous(),
        cache=cache,
        page_table=page_table,
        rows=rows,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        table_stride=page_table.stride(0),
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[3],
        NUM_HEADS=num_heads,
        BLOCK_H=next_power_of_2(num_heads),
        HEAD_DIM=head_dim,
        BLOCK_D=next_power_of_2(head_dim),
        HALF_ROPE=half_rope,
        BLOCK_HALF=next_power_of_2(half_rope),
        INTERLEAVED=interleaved,
    )


def select_keys(
    queries: Tensor, weights: Tensor, cache: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor, top_k: int
) -> Tensor:
    """[tokens, top_k]: the positions of each token's best keys, in ascending order. Of equal keys the first wins.

    A token with fewer keys gets 0 to top_k - 1, whose reader must stop at the token's own position.
    """
    selected = rows.new_empty((queries.shape[0], top_k))
    run = triton_select_keys if queries.is_cuda else reference_select_keys
    run(selected, queries, weights, cache, page_table, rows, positions)
    return selected


@custom_op("selected")
def reference_select_keys(
    selected: Tensor,
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
) -> None:
    top_k, page_size = selected.shape[1], cache.shape[3]
    selected.copy_(torch.arange(top_k, device=rows.device))
    must_choose = positions >= top_k
    for row in rows[must_choose].unique().tolist():
        (own,) = (must_choose & (rows == row)).nonzero(as_tuple=True)
        key_positions = torch.arange(int(positions[own].max()) + 1, device=rows.device)
        keys = cache[page_table[row, key_positions // page_size], 0, 0, key_positions % page_size].float()
        for tokens in own.split(max(_MAX_PAIRS // len(keys), 1)):
            scores = (weights[tokens, None].float() @ (queries[tokens].float() @ keys.T).relu())[:, 0]
            scores.masked_fill_(key_positions > positions[tokens, None], -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
            selected[tokens] = best.sort().values.to(selected.dtype)


@custom_op("selected")
def triton_select_keys(
    selected: Tensor,
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
) -> None:
    (num_tokens, num_heads, head_dim), top_k, page_size = queries.shape, selected.shape[1], cache.shape[3]
    most_keys = cdiv(page_table.shape[1] * page_size, 16) * 16
    slice_tokens = min(max(SCORES_BYTES // (4 * most_keys), 1), num_tokens)
    scores = queries.new_empty((slice_tokens, most_keys), dtype=torch.float32)
    block_n = 128 if queries.element_size() == 2 else 32
    for first_token in range(0, num_tokens, slice_tokens):
        count = min(slice_tokens, num_tokens - first_token)
        splits = min(cdiv(4 * chip(queries.device).num_sms, count), cdiv(most_keys, block_n))
        _score_keys[(count, splits)](
            scores=scores,
            queries=queries,
            weights=weights,
            cache=cache,
            page_table=page_table,
            rows=rows,
            positions=positions,
            first_token=first_token,
            scores_stride=most_keys,
            table_stride=page_table.stride(0),
            WEIGHTS_STRIDE=weights.stride(0),
            PAGE_STRIDE=cache.stride(0),
            PAGE_SIZE=page_size,
            NUM_HEADS=num_heads,
            BLOCK_H=max(next_power_of_2(num_heads), 16),
            HEAD_DIM=head_dim,
            BLOCK_D=max(next_power_of_2(head_dim), 16),
            BLOCK_N=block_n,
            TOP_K=top_k,
            num_stages=2,
        )
        _select_top_k[(count,)](
            selected=selected,
            scores=scores,
            positions=positions,
            first_token=first_token,
            scores_stride=most_keys,
            TOP_K=top_k,
            BLOCK=min(next_power_of_2(max(top_k, 256)), _SELECT_BLOCK),
            num_warps=8,
        )


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _indexer_rope_and_cache(
    queries: tl.tensor,
    raw_queries: tl.tensor,
    keys: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    table_stride: int,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HALF_ROPE: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    angles = cos_sin_cache + position * 2 * HALF_ROPE + pair
    cos, sin = tl.load(angles, pair < HALF_ROPE, 0.0), tl.load(angles + HALF_ROPE, pair < HALF_ROPE, 0.0)
    offs = tl.arange(0, BLOCK_D)[None, :]
    passes = (offs >= 2 * HALF_ROPE) & (offs < HEAD_DIM)

    head = tl.arange(0, BLOCK_H)[:, None]
    starts, is_head = (token * NUM_HEADS + head) * HEAD_DIM, head < NUM_HEADS
    rotate(queries + starts, raw_queries + starts, is_head, cos, sin, HALF_ROPE, INTERLEAVED)
    tl.store(queries + starts + offs, tl.load(raw_queries + starts + offs, is_head & passes), is_head & passes)

    slot, key = cache + page * PAGE_STRIDE + position % PAGE_SIZE * HEAD_DIM, keys + token * HEAD_DIM
    rotate(slot, key, pair < HALF_ROPE, cos, sin, HALF_ROPE, INTERLEAVED)
    tl.store(slot + offs, tl.load(key + offs, passes).to(tl.float32), passes)


@launchable
@triton.jit(do_not_specialize=["first_token", "table_stride"], do_not_specialize_on_alignment=["weights"])
def _score_keys(
    scores: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    first_token: int,
    scores_stride: int,
    table_stride: int,
    WEIGHTS_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """The programs of one token take its blocks of keys in turn, so no length is needed on the host."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    kv_end = tl.load(positions + token) + 1
    if kv_end > TOP_K:
        head = tl.arange(0, BLOCK_H)
        q = load_rows(queries + (token * NUM_HEADS + head) * HEAD_DIM, head < NUM_HEADS, HEAD_DIM, BLOCK_D)
        weight = tl.load(weights + token * WEIGHTS_STRIDE + head, head < NUM_HEADS, 0.0).to(tl.float32)
        pages = page_table + tl.load(rows + token) * table_stride
        own_scores = scores + tl.program_id(0).to(tl.int64) * scores_stride
        for start_n in range(tl.program_id(1) * BLOCK_N, kv_end, tl.num_programs(1) * BLOCK_N):
            kv_pos = start_n + tl.arange(0, BLOCK_N)
            page = load_page_ids(pages, kv_pos, kv_end, PAGE_SIZE).to(tl.int64)
            k_ptrs = cache + page * PAGE_STRIDE + kv_pos % PAGE_SIZE * HEAD_DIM
            k = load_rows(k_ptrs, kv_pos < kv_end, HEAD_DIM, BLOCK_D).to(q.dtype)
            products = tl.dot(k, tl.trans(q), input_precision="ieee")  # [BLOCK_N, BLOCK_H]
            tl.store(own_scores + kv_pos, tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1), kv_pos < kv_end)


@triton.jit
def _load_ordered_bits(scores: tl.tensor, kv_pos: tl.tensor, kv_end: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores. Past the end they are 0, which is below any number's."""
    score = tl.load(scores + kv_pos, kv_pos < kv_end, 0.0)
    bits = tl.where(score == 0.0, 0, score.to(tl.int32, bitcast=True))  # -0.0 equals 0.0.
    ordered = bits ^ ((bits >> 31) | -0x80000000)
    return tl.where(kv_pos < kv_end, ordered, 0).to(tl.uint32, bitcast=True)


@launchable
@triton.jit(do_not_specialize=["first_token"])
def _select_top_k(
    selected: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    first_token: int,
    scores_stride: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A radix select: four histograms find the TOP_K-th score a byte at a time, and one more pass lists the keys."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    kv_end = tl.load(positions + token) + 1
    own_scores, out = scores + tl.program_id(0).to(tl.int64) * scores_stride, selected + token * TOP_K
    offs, digits = tl.arange(0, BLOCK), tl.arange(0, 256)
    if kv_end <= TOP_K:
        for start in range(0, TOP_K, BLOCK):
            tl.store(out + start + offs, start + offs, start + offs < TOP_K)
    else:
        threshold = tl.zeros((), tl.uint32)  # The bytes found so far.
        wanted = tl.full((), TOP_K, tl.int32)  # Among the scores that begin with those bytes.
        for byte in tl.static_range(4):
            counts = tl.zeros((256,), tl.int32)
            for start in range(0, kv_end, BLOCK):
                leading = _load_ordered_bits(own_scores, start + offs, kv_end) >> (24 - 8 * byte)
                # Other scores count as digit 0, whose count is never needed.
                counts += tl.histogram(tl.where(leading >> 8 == threshold, leading & 255, 0).to(tl.int32), 256)
            above = tl.sum(counts) - tl.cumsum(counts, 0)  # For each digit, the scores with a larger one.
            digit = tl.min(tl.where(above < wanted, digits, 255))
            wanted -= tl.sum(tl.where(digits == digit, above, 0))
            threshold = threshold << 8 | digit.to(tl.uint32)

        taken = tl.zeros((), tl.int32)
        for start in range(0, kv_end, BLOCK):
            ordered = _load_ordered_bits(own_scores, start + offs, kv_end)
            ties = (ordered == threshold).to(tl.int32)
            takes = ((ordered > threshold) | ((ties == 1) & (tl.cumsum(ties, 0) <= wanted))).to(tl.int32)
            tl.store(out + taken + tl.cumsum(takes, 0) - 1, start + offs, takes == 1)
            taken += tl.sum(takes)
            wanted -= tl.sum(ties)
