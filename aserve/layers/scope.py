"""Where a layer under construction declares its weights and its caches."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from aserve.attention.base import AttentionLayer, AttentionSpec, KVCache, StateCache
from aserve.layers.parallel import SINGLE_RANK, Shard, TPGroup
from aserve.layers.quant.loader import MatrixLoader
from aserve.layers.quant.scheme import UNQUANTIZED, Quantization
from aserve.layers.weights import Declaration, KernelChecks, Param, Source, Weights


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` is the scope below it.

    Constructors only allocate and declare. On the meta device they therefore give a model's sizes at no cost.
    """

    device: torch.device
    dtype: torch.dtype
    context_length: int
    fp8_kv_cache: bool = False
    max_drafts: int = 0
    tp_group: TPGroup = SINGLE_RANK
    quantization: Quantization = UNQUANTIZED
    stored_names: Collection[str] = ()  # Of the first checkpoint, for optional parts that no config mentions.
    prefix: str = ""
    weights: Weights = field(default_factory=Weights)
    attention_layers: list[AttentionLayer] = field(default_factory=list)
    state_caches: list[StateCache] = field(default_factory=list)
    kernel_checks: KernelChecks = field(default_factory=dict)

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return _as_stored(self.prefix + name, self.weights.renames, self.stored_names) in self.stored_names

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Memory for weights, which a declaration is to fill."""
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.weights.nbytes += tensor.nbytes
        self.weights.tensors.append(tensor)
        return tensor

    def param(
        self,
        name: str,
        size: int | Shard,
        *,
        dtype: torch.dtype | None = None,
        into: Tensor | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        dummy_value: float | None = None,
    ) -> Tensor:
        """Declares a stored vector, and returns the tensor that it will be loaded into: `into`, or a new one."""
        shard = Shard.of(size).columns
        target = self.empty(shard.size, dtype=dtype) if into is None else into

        def write(stored: Tensor) -> None:
            target.copy_(transform(stored) if transform else stored)

        params = [
            Param((Source(self.prefix + name, (shard.whole,), target.dtype, shard, dummy_value=dummy_value),), write)
        ]
        self.declare(lambda tensors: params)
        return target

    def declare(self, declaration: Declaration) -> None:
        self.weights.declarations.append(declaration)

    def on_finalize(self, fill: Callable[[], object]) -> None:
        """`fill` runs after every load, and writes in place a tensor that no checkpoint holds."""
        self.weights.finalizers.append(fill)

    @property
    def matrix_loader(self) -> MatrixLoader:
        format_for, renames, names = self.quantization.format_for, self.weights.renames, self.stored_names
        quantization = self.quantization._replace(format_for=lambda name: format_for(_as_stored(name, renames, names)))
        return MatrixLoader(self.prefix, quantization, self.dtype, self.device)

    def attention_layer(
        self, spec: AttentionSpec, shared_cache: KVCache | None = None, sinks: Tensor | None = None
    ) -> AttentionLayer:
        """Layers must attend in the order of these calls. `shared_cache` is that of an earlier layer."""
        spec = replace(spec, fp8_kv_cache=self.fp8_kv_cache, sinks=sinks is not None)
        self.attention_layers.append(AttentionLayer(spec, shared_cache or KVCache(spec.cache_spec), sinks))
        return self.attention_layers[-1]

    def state_cache(self, size: int, row_size: int) -> StateCache:
        self.state_caches.append(StateCache(size, row_size))
        return self.state_caches[-1]


def _as_stored(name: str, renames: Mapping[str, str], stored_names: Collection[str]) -> str:
    """The checkpoint's spelling of one of our names, by which its quantization knows the weight."""
    spellings = (name.replace(ours, theirs) for theirs, ours in renames.items())
    return next((spelling for spelling in spellings if spelling in stored_names), name)
