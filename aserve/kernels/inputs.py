"""The device's part in preparing a step: page table edits, and tokens that the host has not seen yet."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import launchable

_BLOCK = 1024


def begin_step(tokens: Tensor, rows: Tensor, last_tokens: Tensor, page_table: Tensor, edits: Tensor) -> None:
    """Negative tokens become their row's last sampled one. `edits` is a count, then triples of row, index and page."""
    run = triton_begin_step if tokens.is_cuda else reference_begin_step
    run(tokens, rows, last_tokens, page_table, edits)


def reference_begin_step(tokens: Tensor, rows: Tensor, last_tokens: Tensor, page_table: Tensor, edits: Tensor) -> None:
    torch.where(tokens < 0, last_tokens[rows], tokens, out=tokens)
    edit_page_table(page_table, edits[1 : 1 + 3 * int(edits[0])])


def edit_page_table(page_table: Tensor, triples: Tensor) -> None:
    page_table[triples[0::3], triples[1::3]] = triples[2::3]


def triton_begin_step(tokens: Tensor, rows: Tensor, last_tokens: Tensor, page_table: Tensor, edits: Tensor) -> None:
    _begin_step[(2,)](
        tokens=tokens,
        rows=rows,
        last_tokens=last_tokens,
        page_table=page_table,
        edits=edits,
        num_tokens=len(tokens),
        table_stride=page_table.stride(0),
        BLOCK=_BLOCK,
    )


# No PDL here: the kernels after this one read the page table before their `pdl_wait`.
@launchable
@triton.jit(do_not_specialize=["num_tokens", "table_stride"])
def _begin_step(
    tokens: tl.tensor,
    rows: tl.tensor,
    last_tokens: tl.tensor,
    page_table: tl.tensor,
    edits: tl.tensor,
    num_tokens: int,
    table_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    """Program 0 fills in the pending tokens, and program 1 edits the page table."""
    if tl.program_id(0) == 0:
        for start in range(0, num_tokens, BLOCK):
            token = start + tl.arange(0, BLOCK)
            row = tl.load(rows + token, token < num_tokens, 0)
            pending = tl.load(tokens + token, token < num_tokens, 0) < 0
            tl.store(tokens + token, tl.load(last_tokens + row, pending), pending)
    else:
        num_edits = tl.load(edits)
        for start in range(0, num_edits, BLOCK):
            edit = start + tl.arange(0, BLOCK)
            mask = edit < num_edits
            triple = edits + 1 + 3 * edit
            target = page_table + tl.load(triple, mask) * table_stride + tl.load(triple + 1, mask)
            tl.store(target, tl.load(triple + 2, mask), mask)
