"""Builds a model from a checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from aserve.layers.scope import Scope, Weights
from aserve.models.checkpoint import Checkpoint
from aserve.models.decoder import Decoder
from aserve.models.families import find_family
from aserve.models.weights import RandomWeights, StoredWeights


class _Counted:
    """Reports the size of each tensor that is read."""

    def __init__(self, weights: Weights, report: Callable[[int], object]) -> None:
        self._weights = weights
        self._report = report

    def has(self, name: str) -> bool:
        return self._weights.has(name)

    def read(self, name: str, out: Tensor) -> None:
        self._weights.read(name, out)
        self._report(out.nbytes)


class _ShapesOnly(TorchFunctionMode):
    """Skips the arithmetic that layers do on their weights. On meta tensors it would import torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.add_, Tensor.copy_) and args[0].is_meta:
            return args[0]
        if func is torch.stack and len(args) == 1 and not kwargs and args[0][0].is_meta:
            return args[0][0].new_empty((len(args[0]), *args[0][0].shape))
        return func(*args, **(kwargs or {}))


def outline_model(checkpoint: Checkpoint, dtype: torch.dtype, context_length: int) -> tuple[Decoder, int]:
    """The model with tensors that take no memory, and the bytes that its weights will take."""
    meta = torch.device("meta")
    sizes: list[int] = []
    scope = Scope(_Counted(RandomWeights(meta, 0), sizes.append), meta, dtype, context_length)
    with _ShapesOnly():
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
) -> Decoder:
    family = find_family(checkpoint.config)
    if load_format == "dummy":
        return family(Scope(RandomWeights(device, seed), device, dtype, context_length), checkpoint.config)

    with (
        StoredWeights(checkpoint, load_format) as weights,
        tqdm(desc="Loading weights", total=weight_bytes, unit="B", unit_scale=True) as bar,
    ):

        def report(size: int) -> None:
            check_cancelled()
            bar.update(min(size, weight_bytes - bar.n))  # A tied head that is stored as well is read on top.

        model = family(Scope(_Counted(weights, report), device, dtype, context_length), checkpoint.config)
        weights.check_all_read()
    return model
