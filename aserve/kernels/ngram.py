"""N-gram speculation (prompt lookup).

Finds the longest n-gram that ends a request and also occurs earlier in it, and drafts the tokens that followed its
latest such occurrence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import launchable, next_power_of_2

_MAX_NGRAM = 6
_BLOCK = 2048


def ngram_lookup(drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Fills `drafts` [requests, num_drafts]. `history` [pages, page_size] holds each request's tokens, paged like KV.

    If too few tokens follow the match, they are repeated. Without any match, the last token is repeated.
    """
    run = triton_ngram_lookup if drafts.is_cuda else reference_ngram_lookup
    run(drafts, history, page_table, rows, positions)


def reference_ngram_lookup(
    drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor
) -> None:
    for out, row, last in zip(drafts, rows.tolist(), positions.tolist(), strict=True):
        tokens = history[page_table[row, : last // history.shape[1] + 1]].flatten()[: last + 1]
        ends = torch.arange(last, device=drafts.device)
        source = last
        for back in range(_MAX_NGRAM):
            ends = ends[ends >= back]
            ends = ends[tokens[ends - back] == tokens[max(last - back, 0)]]
            source = int(ends[-1]) + 1 if len(ends) else source
        out.copy_(tokens[source + torch.arange(len(out), device=drafts.device) % (last + 1 - source)])


def triton_ngram_lookup(drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor) -> None:
    num_requests, num_drafts = drafts.shape
    _ngram_lookup[(num_requests,)](
        drafts=drafts,
        history=history,
        page_table=page_table,
        rows=rows,
        positions=positions,
        table_stride=page_table.stride(0),
        PAGE_SIZE=history.shape[1],
        NUM_DRAFTS=num_drafts,
        BLOCK_DRAFTS=next_power_of_2(num_drafts),
        MAX_NGRAM=_MAX_NGRAM,
        BLOCK=_BLOCK,
        num_warps=8,
    )


@triton.jit
def _token_at(history: tl.tensor, pages: tl.tensor, position: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(history + tl.load(pages + position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE)


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _ngram_lookup(
    drafts: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    PAGE_SIZE: tl.constexpr,
    NUM_DRAFTS: tl.constexpr,
    BLOCK_DRAFTS: tl.constexpr,
    MAX_NGRAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    pages = page_table + tl.load(rows + request) * table_stride
    last = tl.load(positions + request)
    # A match is packed as length << 27 | the position after it, so the maximum is the longest and then the latest.
    best = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, last, BLOCK):
        end = tl.minimum(start + tl.arange(0, BLOCK), last - 1)
        matching = end >= 0
        for back in tl.static_range(MAX_NGRAM):
            suffix_token = _token_at(history, pages, tl.maximum(last - back, 0), PAGE_SIZE)
            matching &= (end >= back) & (
                _token_at(history, pages, tl.maximum(end - back, 0), PAGE_SIZE) == suffix_token
            )
            best = tl.maximum(best, tl.where(matching, ((back + 1) << 27) + end + 1, 0))
    found = tl.max(best)
    source = tl.where(found > 0, found & ((1 << 27) - 1), last)
    offs = tl.arange(0, BLOCK_DRAFTS)
    tokens = _token_at(history, pages, source + offs % (last + 1 - source), PAGE_SIZE)
    tl.store(drafts + request * NUM_DRAFTS + offs, tokens, offs < NUM_DRAFTS)
