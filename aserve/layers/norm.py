import torch
from torch import Tensor

from aserve.kernels.group_norm import group_norm, mean_squares
from aserve.kernels.norm import rms_norm
from aserve.layers.parallel import SINGLE_RANK, TPGroup
from aserve.layers.scope import Scope


class RMSNorm:
    """Most norms are never called: they are handed to the `Linear` after them, which fuses them."""

    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight."""
        self.weight = scope.param("weight", size, dtype=torch.float32, transform=lambda stored: stored.float() + offset)
        self.eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None, out_scale: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, residual, out_scale)


class GroupRMSNorm:
    """In place, over the first `len(weight)` columns, in groups of `size` of which the last may be shorter."""

    def __init__(self, weight: Tensor, size: int, eps: float, shared_by: TPGroup = SINGLE_RANK) -> None:
        """Each rank of `shared_by` holds an equal part of every group."""
        self.weight, self.size, self.eps, self.tp_group = weight, size, eps, shared_by

    def __call__(self, x: Tensor) -> Tensor:
        summed = None
        if self.tp_group.size > 1:
            summed = self.tp_group.all_reduce(mean_squares(x[:, : len(self.weight)], self.size))
        group_norm(x, self.weight, self.size, self.eps, summed, self.tp_group.size)
        return x
