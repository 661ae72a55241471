"""The sizes and weights of a Mamba-2 layer. `recurrent/state.py` says how its state lies in the KV pool.

The recurrent state is [num_heads, head_dim, state_dim]. The layer's projection gives z, x, B, C and dt, and a row of
the ring holds the last four. The heads of a group share B and C.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.recurrent.state import ring_rows, softplus


class MambaShape(NamedTuple):
    num_heads: int
    num_groups: int
    head_dim: int
    state_dim: int
    conv_size: int
    max_drafts: int = 0

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.state_dim

    @property
    def ring_channels(self) -> int:
        return self.conv_channels + self.num_heads

    @property
    def ring_size(self) -> int:
        return ring_rows(self.conv_size, self.max_drafts)

    @property
    def ring_start(self) -> int:
        return self.inner_size * self.state_dim

    @property
    def state_size(self) -> int:
        return self.ring_start + self.ring_size * self.ring_channels

    def __str__(self) -> str:
        return f"{self.num_heads} heads of {self.head_dim}x{self.state_dim} in {self.num_groups} groups"


class MambaWeights(NamedTuple):
    """All in float32."""

    conv: Tensor  # [conv_size, conv_channels]. The last row weighs the current token.
    conv_bias: Tensor  # [conv_channels]
    A_log: Tensor  # [num_heads]
    dt_bias: Tensor  # [num_heads]
    D: Tensor  # [num_heads]
    dt_limits: Tensor  # The smallest and the largest time step.


@triton.jit
def time_step(dt: tl.tensor, dt_bias: tl.tensor, dt_limits: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(dt + dt_bias), tl.load(dt_limits)), tl.load(dt_limits + 1))
