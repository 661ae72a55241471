"""Drafts by lookup: what followed the longest earlier occurrence of a request's last few tokens, the latest such."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import next_power_of_2

_LONGEST_MATCH = 6
_BLOCK = 2048


def ngram_lookup(drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Fills `drafts` [requests, count]. `history` [pages, page size] holds each one's tokens up to its position.

    A match that runs into the present repeats; without any match, the last token does.
    """
    (triton_ngram_lookup if drafts.is_cuda else reference_ngram_lookup)(drafts, history, page_table, rows, positions)


def reference_ngram_lookup(
    drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor
) -> None:
    for out, row, last in zip(drafts, rows.tolist(), positions.tolist(), strict=True):
        tokens = history[page_table[row, : last // history.shape[1] + 1]].flatten()[: last + 1]
        ends = torch.arange(last, device=drafts.device)
        source = last
        for back in range(_LONGEST_MATCH):
            ends = ends[ends >= back]
            ends = ends[tokens[ends - back] == tokens[max(last - back, 0)]]
            source = int(ends[-1]) + 1 if len(ends) else source
        out.copy_(tokens[source + torch.arange(len(out), device=drafts.device) % (last + 1 - source)])


def triton_ngram_lookup(drafts: Tensor, history: Tensor, page_table: Tensor, rows: Tensor, positions: Tensor) -> None:
    requests, count = drafts.shape
    _ngram_lookup[(requests,)](
        *(drafts, history, page_table, rows, positions, page_table.stride(0)),
        *(history.shape[1], count, next_power_of_2(count), _LONGEST_MATCH, _BLOCK),
        num_warps=8,
    )


@triton.jit
def _token_at(history: tl.tensor, pages: tl.tensor, position: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(history + tl.load(pages + position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE)


@triton.jit(do_not_specialize=["table_stride"])
def _ngram_lookup(
    drafts: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    PAGE_SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    pages = page_table + tl.load(rows + request) * table_stride
    last = tl.load(positions + request)
    best = tl.zeros((BLOCK,), tl.int32)  # The match's length above bit 27, and the position after it below.
    for start in range(0, last, BLOCK):
        end = tl.minimum(start + tl.arange(0, BLOCK), last - 1)
        matching = end >= 0
        for back in tl.static_range(LONGEST):
            wanted = _token_at(history, pages, tl.maximum(last - back, 0), PAGE_SIZE)
            matching &= (end >= back) & (_token_at(history, pages, tl.maximum(end - back, 0), PAGE_SIZE) == wanted)
            best = tl.maximum(best, tl.where(matching, ((back + 1) << 27) + end + 1, 0))
    found = tl.max(best)
    source = tl.where(found > 0, found & ((1 << 27) - 1), last)
    step = tl.arange(0, COUNT_BLOCK)
    tokens = _token_at(history, pages, source + step % (last + 1 - source), PAGE_SIZE)
    tl.store(drafts + request * COUNT + step, tokens, step < COUNT)
