"""How a Gated DeltaNet layer's state lies in pages of the KV pool.

A state is one run of float32, cut into pages:

    recurrent state    [num_v_heads, head_k_dim, head_v_dim]
    conv state         [ring_size, ring_channels], a ring of raw inputs: position p is in row p % ring_size

A row of the ring holds q, k and v before the convolution, then the gates' inputs b and a. As a ring it is never
shifted, so a step writes only rows that it does not read. With drafts it is longer, and the recurrent state lags at
the last token that was certain: the next step replays the accepted drafts from the ring.

A request has four slots for states, each with its pages and a position. A chunk starts from SOURCE if it starts at
that slot's position (a prefix hit), from zeros at position 0, and otherwise from LIVE. It ends in LIVE, and leaves a
copy in each of the two slots before LIVE whose position it passes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

LIVE, SOURCE = tl.constexpr(2), tl.constexpr(3)
L2_EPS = tl.constexpr(1e-6)


class GatedDeltaShape(NamedTuple):
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv_size: int
    max_drafts: int = 0

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_k_heads * self.head_k_dim + self.num_v_heads * self.head_v_dim

    @property
    def ring_channels(self) -> int:
        return self.conv_channels + 2 * self.num_v_heads

    @property
    def ring_size(self) -> int:
        """The convolution's history, the drafts to replay, and a token with its own drafts."""
        return self.conv_size + 2 * self.max_drafts

    @property
    def ring_start(self) -> int:
        return self.num_v_heads * self.head_k_dim * self.head_v_dim

    @property
    def state_size(self) -> int:
        return self.ring_start + self.ring_size * self.ring_channels

    def __str__(self) -> str:
        return f"{self.num_v_heads} heads of {self.head_k_dim}x{self.head_v_dim} over {self.num_k_heads} key heads"


class GatedDeltaWeights(NamedTuple):
    """All in float32."""

    conv: Tensor  # [conv_size, conv_channels]. The last row weighs the current token.
    A_log: Tensor  # [num_v_heads]
    dt_bias: Tensor  # [num_v_heads]
    norm: Tensor  # [head_v_dim]


class PagedState(NamedTuple):
    storage: Tensor  # [pages, elements]. A page holds whole rows of head_v_dim.
    page_table: Tensor  # [rows, slots, pages]
    slot_positions: Tensor  # [rows, slots]


class StepIndices(NamedTuple):
    """As in `Batch`."""

    rows: Tensor
    positions: Tensor
    chunk_bounds: Tensor
    state_lengths: Tensor | None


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
def log_decay(a: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """g = -exp(A_log) * softplus(a + dt_bias)."""
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return -tl.exp(A_log) * (tl.maximum(x, 0.0) + log1p)
