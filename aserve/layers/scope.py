"""Where a layer under construction gets its tensors and declares its cache."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec
from aserve.layers.parallel import SINGLE_RANK, Shard, TPGroup
from aserve.layers.quant.formats import Quantization


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, out: Tensor, cut: Shard | None = None) -> None:
        """Fills `out` with the tensor or its `cut`. Raises StartError if it is missing or has another shape."""


@dataclass
class LayerCache:
    spec: AttentionSpec
    group: int  # The index of `spec` among the model's distinct ones, and so in `Batch.attend`.
    storage: Tensor  # The engine replaces it once the pool's size is known.


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` is the scope below it."""

    weights: Weights
    device: torch.device
    dtype: torch.dtype
    context_length: int
    prefix: str = ""
    caches: list[LayerCache] = field(default_factory=list)
    quantization: Quantization | None = None
    tp_group: TPGroup = SINGLE_RANK

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def read_into(self, name: str, out: Tensor, cut: Shard | None = None) -> None:
        self.weights.read(self.prefix + name, out, cut)

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None, cut: Shard | None = None) -> Tensor:
        out = self.empty(*shape, dtype=dtype)
        self.read_into(name, out, cut)
        return out

    def cache(self, spec: AttentionSpec) -> LayerCache:
        groups = {cache.spec: cache.group for cache in self.caches}
        self.caches.append(LayerCache(spec, groups.get(spec, len(groups)), self.empty(0)))
        return self.caches[-1]
