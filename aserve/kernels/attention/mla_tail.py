"""Finishes latent attention that another library has done over each decode's first keys."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import attend_block, cache_strides, find_pages, head_shape, load_part
from aserve.kernels.launch import cdiv

_BLOCK = tl.constexpr(16)  # Of heads and of keys.


def attend_recent(
    out: Tensor,
    log_sums: Tensor,
    seen: Tensor,
    queries: Tensor,
    cache: tuple[Tensor, ...],
    step: tuple[Tensor, Tensor, Tensor],
    scale: float,
) -> None:
    """`out` is the result over `seen` keys, and `log_sums` [tokens, heads] the base-2 logarithm of their total weight.

    `cache` is keys and values, and `step` the page table, rows and positions.
    """
    (tokens, heads, width), (keys, values) = queries.shape, cache
    shape = head_shape(width, out.shape[2], latent=True)
    _attend_recent[(tokens, cdiv(heads, _BLOCK.value))](
        *(out, log_sums, seen, queries, keys, *step, scale, step[0].stride(0), *queries.stride()[:2]),
        *(*cache_strides(keys, values)[:3:2], heads, keys.shape[2], *shape[:4]),
        num_stages=1,
    )


@triton.jit(do_not_specialize=["table_stride"])
def _attend_recent(
    out: tl.tensor,
    log_sums: tl.tensor,
    seen: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scale: float,
    table_stride: int,
    query_stride: int,
    query_head_stride: int,
    PAGE_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    MAIN_BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    wanted = head < HEADS
    starts, targets = queries + token * query_stride + head * query_head_stride, out + (token * HEADS + head) * MAIN
    query = (load_part(starts, wanted, MAIN, MAIN_BLOCK), load_part(starts + MAIN, wanted, TAIL, TAIL_BLOCK))
    state = (
        load_part(targets, wanted, MAIN, MAIN_BLOCK).to(tl.float32),
        tl.load(log_sums + token * HEADS + head, wanted, 0.0),
        tl.full((_BLOCK,), 1.0, tl.float32),
    )
    pages, end = page_table + tl.load(rows + token) * table_stride, tl.load(positions + token) + 1
    cache = (keys, PAGE_STRIDE, KEY_STRIDE, keys, PAGE_STRIDE, KEY_STRIDE)
    for start in range(tl.load(seen + token), end, _BLOCK):
        key = start + tl.arange(0, _BLOCK)
        page, present = find_pages(pages, key, end, PAGE_SIZE), key < end
        state = attend_block(
            state, query, cache, page, key, present, present[None, :], scale, None, PAGE_SIZE, MAIN, TAIL, MAIN, True
        )
    column = tl.arange(0, MAIN_BLOCK)[None, :]
    tl.store(targets[:, None] + column, state[0] / state[2][:, None], wanted[:, None] & (column < MAIN))
