"""A model's weights are declared first and loaded afterwards, in place.

So the start and a later update share one path, and no tensor moves under a captured CUDA graph.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aserve.layers.parallel import Shard

Tensors = Mapping[str, Tensor]
"""A checkpoint's whole tensors, by name."""

KernelChecks = dict[str, Callable[[torch.dtype], float]]
"""By description, what compares a layer's kernels with plain torch at start. Each returns the relative error."""

_STAGED_BYTES = 32 << 20


class Source(NamedTuple):
    """A tensor that a checkpoint must hold."""

    name: str
    shape: tuple[int, ...]  # As stored, before sharding.
    dtype: torch.dtype  # Float types of 16 bits or more stand for one another.
    shard: Shard | None = None
    is_scale: bool = False  # Writers differ in the dimensions of size one that they give a quantization scale.
    transposed: bool = False  # The last two dimensions are stored the other way round.
    dummy_value: float | None = None  # For a tensor that would silence the model if it were small and random.

    @property
    def shard_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.shard:
            shape[self.shard.dim] = self.shard.size
        return tuple(shape)


class Param(NamedTuple):
    """Stored tensors that load together, such as a matrix and its scales."""

    sources: tuple[Source, ...]
    write: Callable[..., object]  # Takes this rank's shard of each source, on any device, and fills the model's memory.


Declaration = Callable[[Tensors], Iterable[Param]]
"""It sees the checkpoint, because the same weights are stored in several ways: fused or not, quantized or not.

It must not refer to a `Scope`. That would make a reference cycle, and the weights would outlive their engine.
"""


@dataclass
class Weights:
    """All that one model has declared."""

    declarations: list[Declaration] = field(default_factory=list)
    finalizers: list[Callable[[], object]] = field(default_factory=list)  # They fill tensors that no checkpoint holds.
    renames: dict[str, str] = field(default_factory=dict)  # From another spelling of a part of a name to ours.
    ignored_prefixes: list[str] = field(default_factory=list)  # Of tensors that a checkpoint may hold to no effect.
    nbytes: int = 0
    tensors: list[Tensor] = field(default_factory=list)  # The memory that a release gives back.
    linears: list[Any] = field(default_factory=list)  # Each `Linear`, for LoRA adapters to find.

    def params(self, tensors: Tensors) -> list[Param]:
        return [param for declaration in self.declarations for param in declaration(tensors)]

    def renamed(self, tensors: Tensors) -> Tensors:
        for theirs, ours in self.renames.items():
            tensors = {name.replace(theirs, ours): tensor for name, tensor in tensors.items()}
        return tensors

    def finalize(self) -> None:
        for finalizer in self.finalizers:
            finalizer()


def copy_matrix(target: Tensor, stored: Tensor) -> None:
    """`target.copy_(stored)`, staged through pinned memory on all cores. The CUDA driver would stage on one core."""
    if not (target.is_cuda and stored.is_cpu and target.numel()):
        target.copy_(stored)
        return
    rows = max(_STAGED_BYTES // target[0].nbytes, 1)
    for piece, values in zip(target.split(rows), stored.split(rows), strict=True):
        staged = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
        piece.copy_(staged.copy_(values), non_blocking=True)
