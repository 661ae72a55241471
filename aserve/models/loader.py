"""Builds a model from a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.quantization import find_quantization, is_scale
from aserve.checkpoint.tensors import RandomWeights, StoredWeights, stored_names
from aserve.layers.parallel import SINGLE_RANK, Shard, TPGroup
from aserve.layers.quant.formats import Quantization
from aserve.layers.scope import Scope, Weights
from aserve.models.decoder import Decoder
from aserve.models.registry import find_family


class _Counted:
    """Reports the size of each tensor that is read."""

    def __init__(self, weights: Weights, report: Callable[[int], object]) -> None:
        self._weights = weights
        self._report = report

    def has(self, name: str) -> bool:
        return self._weights.has(name)

    def read(self, name: str, out: Tensor, cut: Shard | None = None) -> None:
        self._weights.read(name, out, cut)
        self._report(out.nbytes)


class _ShapesOnly(TorchFunctionMode):
    """Skips the arithmetic that layers do on their weights. On meta tensors it would import torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.add_, Tensor.copy_) and args[0].is_meta:
            return args[0]
        if func is torch.stack and len(args) == 1 and not kwargs and args[0][0].is_meta:
            return args[0][0].new_empty((len(args[0]), *args[0][0].shape))
        return func(*args, **(kwargs or {}))


def checkpoint_quantization(
    checkpoint: Checkpoint, requested: str | None = None, weights: StoredWeights | None = None
) -> Quantization | None:
    """For the scope that reads this checkpoint. `requested` is --quantization; `weights` are its files, once open."""
    return find_quantization(checkpoint.config, requested, weights.names if weights else stored_names(checkpoint))


@contextmanager
def outlining() -> Iterator[tuple[Weights, list[int]]]:
    """Weights for building on the meta device, and the sizes of those that have been read."""
    sizes: list[int] = []
    with _ShapesOnly():
        yield _Counted(RandomWeights(torch.device("meta"), 0), sizes.append), sizes


def outline_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    context_length: int,
    quantization: Quantization | None = None,
    tp_group: TPGroup = SINGLE_RANK,
) -> tuple[Decoder, int]:
    """The model with tensors that take no memory, and the bytes that its weights will take."""
    quantization = quantization or checkpoint_quantization(checkpoint)
    with outlining() as (weights, sizes):
        scope = Scope(
            weights, torch.device("meta"), dtype, context_length, quantization=quantization, tp_group=tp_group
        )
        return find_family(checkpoint.config)(scope, checkpoint.config), sum(sizes)


def load_model(
    checkpoint: Checkpoint,
    *,
    device: torch.device,
    dtype: torch.dtype,
    context_length: int,
    load_format: str,
    seed: int,
    weight_bytes: int,
    check_cancelled: Callable[[], None],
    quantization: str | None = None,
    tp_group: TPGroup = SINGLE_RANK,
) -> Decoder:
    family = find_family(checkpoint.config)
    if load_format == "dummy":
        scheme = checkpoint_quantization(checkpoint, quantization)
        scope = Scope(
            RandomWeights(device, seed), device, dtype, context_length, quantization=scheme, tp_group=tp_group
        )
        return family(scope, checkpoint.config)

    with (
        StoredWeights(checkpoint, load_format) as weights,
        tqdm(desc="Loading weights", total=weight_bytes, unit="B", unit_scale=True, disable=tp_group.rank > 0) as bar,
    ):
        scheme = checkpoint_quantization(checkpoint, quantization, weights)
        if scheme and not any(map(is_scale, weights.names)):  # More is read than is kept.
            bar.reset(outline_model(checkpoint, dtype, context_length, tp_group=tp_group)[1])

        def report(size: int) -> None:
            check_cancelled()
            bar.update(min(size, (bar.total or 0) - bar.n))  # A tied head that is stored as well is read on top.

        scope = Scope(_Counted(weights, report), device, dtype, context_length, quantization=scheme, tp_group=tp_group)
        model = family(scope, checkpoint.config)
        weights.check_all_read()
    return model
