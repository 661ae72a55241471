"""Works out a model's 8-bit format from its config, the names of its tensors and --quantization."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from aserve.errors import StartError
from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.layers.quant.formats import BLOCK_FP8, FP8, INT8, Quantization, WeightFormat

_BY_FLAG = {format.name: format for format in (INT8, FP8)}
_KEPT_FLOAT = ("lm_head.weight", "eh_proj.weight")


def find_quantization(config: Any, requested: str | None, names: Collection[str]) -> Quantization | None:
    """`names` are the stored tensors, if they are known. What it returns also converts random weights to match."""
    stored = _declared(config) or _detected(names, requested)
    if stored is None:
        return None if requested is None else Quantization(_BY_FLAG[requested], _matching([".*"], []))
    if requested and _BY_FLAG[requested].dtype != stored.format.dtype:
        raise StartError(f"--quantization is {requested}, but the checkpoint is {stored.format.name}; drop the flag.")
    if not names:
        return stored
    scaled = {name.removesuffix("_inv").removesuffix("_scale") for name in names if is_scale(name)}
    if not scaled:
        raise StartError(
            f"The config says that the checkpoint is {stored.format.name}, but it has no weight_scale or "
            "weight_scale_inv tensors; if its weights are float, remove quantization_config."
        )
    return replace(stored, converts=lambda name: name in scaled or (name not in names and stored.converts(name)))


def is_scale(name: str) -> bool:
    return name.removesuffix("_inv").endswith(("weight_scale", "proj_scale"))


def _detected(names: Collection[str], requested: str | None) -> Quantization | None:
    """Channel-INT8 checkpoints say nothing in their config."""
    scale = next(filter(is_scale, names), None)
    if scale is None:
        return None
    format = BLOCK_FP8 if scale.endswith("_inv") else _BY_FLAG[requested or INT8.name]
    return Quantization(format, _matching([".*"], []))


def _declared(config: Any) -> Quantization | None:
    stored = getattr(config, "quantization_config", None) or getattr(config, "compression_config", None)
    if not stored:
        return None
    method = stored.get("quant_method") if isinstance(stored, dict) else stored
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "compressed_tensors": _compressed_tensors}
    if not isinstance(method, str) or method not in readers:
        raise StartError(
            f"The checkpoint is quantized ({method}), which is not supported; aserve reads fp8, compressed-tensors "
            "W8A8 and Channel-INT8."
        )
    try:
        return readers[method](stored)
    except (AttributeError, TypeError, re.error) as error:
        raise StartError(f"The config's quantization_config is malformed: {error}.") from error


def _fp8(stored: dict[str, Any]) -> Quantization:
    _require(stored, "", fmt=("e4m3", None), weight_block_size=([SCALE_BLOCK, SCALE_BLOCK], None))
    _require(stored, "", activation_scheme=("dynamic", "static", None))
    skipped = stored.get("modules_to_not_convert") or stored.get("ignored_layers") or []
    converts = _matching([".*"], [rf"(.*\.)?{re.escape(module)}(\.|$)" for module in skipped])
    return Quantization(BLOCK_FP8, converts) if stored.get("weight_block_size") else Quantization(FP8, converts, True)


def _compressed_tensors(stored: dict[str, Any]) -> Quantization:
    _require(stored, "", format=("int-quantized", "float-quantized", "naive-quantized"))
    _require(stored.get("sparsity_config") or {}, "sparsity_config.", format=("dense", None))
    if stored.get("transform_config"):
        raise StartError("The checkpoint's quantization has a transform_config, which is not supported.")
    groups = stored.get("config_groups") or {}
    schemes = {_scheme(group, f"{name}.") for name, group in groups.items()}
    if len(schemes) != 1:
        raise StartError(f"The checkpoint's config_groups hold {len(schemes)} schemes, but aserve needs exactly one.")
    format, per_tensor = schemes.pop()
    targets = [target for group in groups.values() for target in group.get("targets") or ["Linear"]]
    converts = _matching(list(map(_pattern, targets)), list(map(_pattern, stored.get("ignore") or [])))
    return Quantization(format, converts, per_tensor)


def _scheme(group: dict[str, Any], place: str) -> tuple[WeightFormat, bool]:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    _require(weights, f"{place}weights.", num_bits=(8,), type=("int", "float"), symmetric=(True, None))
    integer = weights["type"] == "int"
    _require(weights, f"{place}weights.", strategy=("channel", "tensor") if integer else ("channel", "tensor", "block"))
    if not inputs:
        raise StartError(f"The checkpoint's {place}input_activations is empty, but aserve runs only W8A8 schemes.")
    _require(inputs, f"{place}input_activations.", num_bits=(8,), type=(weights["type"],), symmetric=(True, None))
    if weights["strategy"] == "block":
        _require(
            weights, f"{place}weights.", block_structure=([SCALE_BLOCK, SCALE_BLOCK], f"{SCALE_BLOCK}x{SCALE_BLOCK}")
        )
        return BLOCK_FP8, False
    return INT8 if integer else FP8, weights["strategy"] == "tensor"


def _require(stored: dict[str, Any], place: str, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if stored.get(name) not in values:
            known = " or ".join(repr(value) for value in values if value is not None)
            raise StartError(
                f"The checkpoint's quantization has {place}{name} {stored.get(name)!r}, but aserve runs only {known}."
            )


def _pattern(target: str) -> str:
    """compressed-tensors names modules by class, by regular expression or in full."""
    if target == "Linear":
        return ".*"
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


def _matching(wanted: list[str], skipped: list[str]) -> Callable[[str], bool]:
    accept, reject = ([re.compile(pattern) for pattern in patterns] for patterns in (wanted, skipped))

    def matches(name: str) -> bool:
        module = name.removesuffix(".weight")
        excluded = name.endswith(_KEPT_FLOAT) or any(pattern.match(module) for pattern in reject)
        return not excluded and any(pattern.match(module) for pattern in accept)

    return matches
