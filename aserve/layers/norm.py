import torch
from torch import Tensor

from aserve.kernels.norm import rms_norm
from aserve.layers.scope import Scope


class RMSNorm:
    """Most norms are never called: they are handed to the `Linear` after them, which fuses them."""

    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight."""
        self.weight = scope.param("weight", size, dtype=torch.float32, transform=lambda stored: stored.float() + offset)
        self.eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None, out_scale: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, residual, out_scale)
