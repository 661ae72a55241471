"""How a recurrent layer's state lies in pages of the KV pool.

A state is one run of float32, cut into pages:

    recurrent state    a matrix for each head
    conv state         [ring_size, ring_channels], a ring of raw inputs: position p is in row p % ring_size

A row of the ring holds the convolution's inputs, then those of the gates. As a ring it is never shifted, so a step
writes only rows that it does not read. With drafts it is longer, and the recurrent state lags at the last token that
was certain: the next step replays the accepted drafts from the ring.

A request has four slots for states, each with its pages and a position. A chunk starts from SOURCE if it starts at
that slot's position (a prefix hit), from zeros at position 0, and otherwise from LIVE. It ends in LIVE, and leaves a
copy in each of the two slots before LIVE whose position it passes.
"""

from typing import NamedTuple, Protocol

import triton
import triton.language as tl
from torch import Tensor

LIVE, SOURCE = tl.constexpr(2), tl.constexpr(3)


class StateShape(Protocol):
    @property
    def conv_size(self) -> int: ...

    @property
    def max_drafts(self) -> int: ...

    @property
    def conv_channels(self) -> int: ...

    @property
    def ring_channels(self) -> int: ...

    @property
    def ring_size(self) -> int: ...

    @property
    def ring_start(self) -> int: ...

    @property
    def state_size(self) -> int: ...


class PagedState(NamedTuple):
    storage: Tensor  # [pages, elements]. A page holds whole rows of the heads' matrices.
    page_table: Tensor  # [rows, slots, pages]
    slot_positions: Tensor  # [rows, slots]


class StepIndices(NamedTuple):
    """As in `Batch`."""

    rows: Tensor
    positions: Tensor
    chunk_bounds: Tensor
    state_lengths: Tensor | None


def ring_rows(conv_size: int, max_drafts: int) -> int:
    """The convolution's history, the drafts to replay, and a token with its own drafts."""
    return conv_size + 2 * max_drafts


@triton.jit
def state_pointers(
    storage: tl.tensor,
    pages: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where the elements `index` of the state in `pages` lie."""
    return storage + tl.load(pages + index // PAGE_SIZE, mask, 0).to(tl.int64) * PAGE_STRIDE + index % PAGE_SIZE


@triton.jit
def initial_slot(slot_positions: tl.tensor, start: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(slot_positions + SOURCE) == start, SOURCE, LIVE)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return tl.maximum(x, 0.0) + log1p
