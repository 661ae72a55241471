"""The sizes and weights of a Gated DeltaNet layer. `recurrent/state.py` says how its state lies in the KV pool.

The recurrent state is [num_v_heads, head_k_dim, head_v_dim]. A row of the ring holds q, k and v before the convolution,
then the gates' inputs b and a.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.recurrent.state import ring_rows, softplus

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
        return ring_rows(self.conv_size, self.max_drafts)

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


@triton.jit
def log_decay(a: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """g = -exp(A_log) * softplus(a + dt_bias)."""
    x = a + dt_bias
    return -tl.exp(A_log) * softplus(x)
