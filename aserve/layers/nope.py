"""Attention without positions (NoPE), as RoPE that turns nothing."""

import torch
from torch import Tensor

from aserve.layers.scope import Scope

_ALIGNED_DIM = 16  # The kernel copies the rest of a head, and does so fastest from an aligned start.


def nope_cache(scope: Scope, head_dim: int, rotary_dim: int = _ALIGNED_DIM) -> Tensor:
    """In place of `rope_cache`. With the `rotary_dim` of a model's other layers, it shares their compiled kernels."""
    pairs = min(rotary_dim, head_dim) // 2
    cos_sin_cache = torch.empty((scope.context_length, 2 * pairs), dtype=torch.float32, device=scope.device)

    def fill() -> None:
        cos_sin_cache[:, :pairs], cos_sin_cache[:, pairs:] = 1.0, 0.0

    scope.on_finalize(fill)
    return cos_sin_cache
