"""Fills a model's declared weights from a checkpoint's tensors, or with random numbers."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.layers.quant.w8a8 import scale_factors
from aserve.layers.weights import Param, Source, Tensors, Weights

# Only a multi-token prediction layer has these. The norm keeps its name where the matrix is packed.
_MTP_MARK = re.compile(r"(?<=\.)(eh_proj|enorm)\.weight$")
# Activations are always scaled as they come, so their stored scales are among these.
_UNUSED = re.compile(
    r"^mtp\.|\.rotary_emb\.|\.weight_shape$|[._](input|output|activation)(_global)?_scale(_ub)?$|\.(q|k|v|kv|prob)_scale$"
)


def check_weights(
    weights: Weights, tensors: Tensors, allow_unused: bool = False, allow_missing: bool = False
) -> set[str]:
    """Raises the StartError that loading would, or returns the names that it would load. It reads every value."""
    params, tensors = _match(weights, tensors, allow_unused, allow_missing)
    for param in params:
        _read_shards(param, tensors)
    return {source.name for param in params for source in param.sources}


def _match(weights: Weights, tensors: Tensors, allow_unused: bool, allow_missing: bool) -> tuple[list[Param], Tensors]:
    """Checks names, types and shapes. Returns what is to be loaded, and the tensors under the model's names."""
    tensors = weights.renamed(tensors)
    params = weights.params(tensors)
    if allow_missing:  # Tensors that load together, such as a matrix and its scales, must still come together.
        params = [one for one in params if not one.sources or any(source.name in tensors for source in one.sources)]
    sources = [source for param in params for source in param.sources]
    for source in sources:
        _check_source(source, tensors)
    if not allow_unused:
        left = tensors.keys() - {source.name for source in sources}
        left -= {name for name in left if _is_placeholder_bias(name, tensors)}
        check_all_used({name for name in left if not name.startswith(tuple(weights.ignored_prefixes))})
    return params, tensors


def load_weights(
    weights: Weights,
    tensors: Tensors,
    allow_unused: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
    allow_missing: bool = False,
) -> None:
    """Nothing is written until every shape is checked. `on_progress` hears the bytes read so far, and their total."""
    params, tensors = _match(weights, tensors, allow_unused, allow_missing)
    sizes = [
        sum(math.prod(source.shard_shape) * tensors[source.name].element_size() for source in param.sources)
        for param in params
    ]
    done, total = 0, sum(sizes)
    for param, size in zip(params, sizes, strict=True):
        param.write(*_read_shards(param, tensors))
        done += size
        if on_progress:
            on_progress(done, total)
    weights.finalize()


def load_dummy_weights(weights: Weights, device: torch.device, seed: int) -> None:
    generator = torch.Generator(device).manual_seed(seed)
    for param in weights.params({}):
        param.write(*(_random_tensor(source, generator) for source in param.sources))
    weights.finalize()


def _random_tensor(source: Source, generator: torch.Generator) -> Tensor:
    tensor = torch.empty(source.shard_shape, dtype=source.dtype, device=generator.device)
    if source.dummy_value is not None:
        return tensor.fill_(source.dummy_value)
    # A router's bias would outweigh such small scores and send all tokens the same way.
    if source.name.endswith("bias") or not source.dtype.is_floating_point:
        return tensor.zero_()
    return tensor.uniform_(-1e-3, 1e-3, generator=generator)


def _read_shards(param: Param, tensors: Tensors) -> list[Tensor]:
    shards = [_shard_of(tensors[source.name], source) for source in param.sources]
    for source, shard in zip(param.sources, shards, strict=True):
        if shard.is_floating_point() and shard.numel() and not source.is_scale:
            check_values(source, shard)
    return shards


def check_values(source: Source, shard: Tensor) -> None:
    """One such weight would fail every request. Reductions find it without a temporary copy."""
    if shard.element_size() == 1:  # torch cannot reduce FP8, whose NaNs are the codes 0x7F and 0xFF.
        largest = math.nan if shard.view(torch.int8).amax() == 0x7F or shard.view(torch.uint8).amax() == 0xFF else 0.0
    else:
        extremes = shard.aminmax() if shard.is_contiguous() else (shard.amin(), shard.amax())  # `aminmax` would copy.
        largest = torch.stack(extremes).abs().amax().item()
    if not math.isfinite(largest):
        raise StartError(f"The tensor {source.name} holds NaN or infinity, so the checkpoint is damaged.")
    if largest > torch.finfo(source.dtype).max:
        dtype = str(source.dtype).removeprefix("torch.")
        remedy = "; use --dtype bfloat16" if largest <= torch.finfo(torch.bfloat16).max else ""
        raise StartError(f"The tensor {source.name} holds {largest:g}, too much for {dtype}{remedy}.")


def _shard_of(stored: Tensor, source: Source) -> Tensor:
    stored = stored.mT if source.transposed else stored.reshape(source.shape)
    return source.shard.select(stored) if source.shard else stored


def _check_source(source: Source, tensors: Tensors) -> None:
    name = source.name
    if name not in tensors:
        raise StartError(f"The checkpoint lacks the tensor {name}.")
    stored = tensors[name]
    if stored.dtype != source.dtype:
        _check_convertible(source, stored)
    shape = (*source.shape[:-2], *source.shape[:-3:-1]) if source.transposed else source.shape
    fits = stored.shape == shape
    if source.is_scale:
        if not scale_factors(stored).isfinite().all():
            raise StartError(f"The scale {name} holds NaN or infinity.")
        fits = stored.squeeze().shape == tuple(size for size in source.shape if size != 1)
    if not fits:
        raise StartError(f"The tensor {name} has the shape {list(stored.shape)}, but the config needs {list(shape)}.")


def _check_convertible(source: Source, stored: Tensor) -> None:
    name = source.name
    if source.dtype.itemsize == 1 or not source.dtype.is_floating_point:
        raise StartError(
            f"The tensor {name} is {stored.dtype}, but its quantization needs {source.dtype}; drop --quantization if "
            "it is given, or correct the config."
        )
    if stored.element_size() == 1 and stored.dim() > 1:
        raise StartError(
            f"The tensor {name} is quantized ({stored.dtype}), but the checkpoint lacks {name}_scale or "
            f"{name}_scale_inv, or aserve reads this tensor only in float."
        )
    if not stored.is_floating_point() or stored.element_size() == 1:
        raise StartError(f"The tensor {name} is quantized ({stored.dtype}), which is not supported.")


def _is_placeholder_bias(name: str, tensors: Tensors) -> bool:
    """AutoGPTQ stores a bias of zeros for a layer that has none."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in tensors and not tensors[name].any()


def check_all_used(left: set[str]) -> None:
    mtp_layers = tuple(_MTP_MARK.sub("", name) for name in left if _MTP_MARK.search(name))
    unexpected = sorted(name for name in left if not name.startswith(mtp_layers) and not _UNUSED.search(name))
    if unexpected:
        more = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
        raise StartError(f"The checkpoint holds {unexpected[0]}{more}, for which its config has no place.")
