"""Works out a model's weight formats from its config, the names of its tensors and --quantization."""

import fnmatch
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from aserve.checkpoint.tensors import usual_name
from aserve.errors import StartError
from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.mxfp4 import MXFP4
from aserve.layers.quant.scheme import UNQUANTIZED, Quantization
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, INT8, W8A8Format
from aserve.layers.quant.widened import WidenedFP8

_BY_FLAG = {format.name: format for format in (INT8, FP8)}
_TENSOR_FP8 = replace(FP8, strategy="tensor")
_MX_BLOCK = (1, 32)
_KEPT_FLOAT = (
    "lm_head.weight",
    "eh_proj.weight",
    "mtp.fc.weight",
    "in_proj_a.weight",
    "in_proj_b.weight",
    "in_proj_ba.weight",
)
_MXFP4_WEIGHTS = ("experts.gate_up_proj", "experts.down_proj")


class _Scheme(NamedTuple):
    format: W8A8Format
    applies_to: Callable[[str], bool]  # Takes a weight's name. The other weights stay float.
    embedding_format: W8A8Format | None = None  # If it is not that of the other weights.

    def quantization(self) -> Quantization:
        runs_as = self.format.runs_as
        return Quantization(None if runs_as is FLOAT else runs_as.name, self._format_for)

    def _format_for(self, name: str) -> WeightFormat:
        if not self.applies_to(name):
            return FLOAT
        return self.embedding_format if self.embedding_format and ".embed_tokens" in name else self.format


def find_quantization(config: Any, requested: str | None, names: Collection[str]) -> Quantization:
    """`names` are the stored tensors, if they are known. Without them, only the config and the flag decide."""
    if requested and requested not in _BY_FLAG:  # The flag only names the checkpoint's own method.
        if str(_method(config)).replace("_", "-") != requested.replace("_", "-"):
            raise StartError(
                f"--quantization is {requested}, but the checkpoint is {_method(config) or 'not declared as that'}; "
                f"drop the flag, or convert float weights with {' or '.join(_BY_FLAG)}."
            )
        requested = None
    if _method(config) == "mxfp4":
        if config.model_type != "gpt_oss":
            raise StartError("The checkpoint is quantized (mxfp4), which aserve reads only in the layout of gpt-oss.")
        if any(name.endswith("_blocks") for name in names) or not names:
            return _mxfp4(requested)
        config = None  # A copy in float may have kept the entry.
    stored = _declared(config, names) or _detected(names, requested)
    if stored is None:
        return UNQUANTIZED if requested is None else _Scheme(_BY_FLAG[requested], _matching([".*"], [])).quantization()
    if requested and _BY_FLAG[requested].dtype != stored.format.dtype:
        raise StartError(f"--quantization is {requested}, but the checkpoint is {stored.format.name}; drop the flag.")
    if requested and isinstance(stored.format, WidenedFP8):
        stored = stored._replace(format=replace(stored.format, target=FP8))
    if not names:
        return stored.quantization()
    scaled = {name.removesuffix("_inv").removesuffix("_scale") for name in names if _is_scale(name)}
    if not scaled:
        raise StartError(
            f"The config says that the checkpoint is {stored.format.name}, but it has no weight_scale or "
            "weight_scale_inv tensors; if its weights are float, remove quantization_config."
        )
    known = set(names)

    def applies_to(name: str) -> bool:
        """The tensors that are there outrank the config's lists."""
        return name in scaled if name in known else stored.applies_to(name)

    return stored._replace(applies_to=applies_to).quantization()


def _mxfp4(requested: str | None) -> Quantization:
    if requested:
        raise StartError(f"--quantization is {requested}, but the checkpoint is mxfp4; drop the flag.")
    return Quantization(MXFP4.name, lambda name: MXFP4 if name.endswith(_MXFP4_WEIGHTS) else FLOAT)


def _is_scale(name: str) -> bool:
    return name.removesuffix("_inv").endswith(("weight_scale", "proj_scale"))


def _detected(names: Collection[str], requested: str | None) -> _Scheme | None:
    """Channel-INT8 checkpoints say nothing in their config."""
    scale = next(filter(_is_scale, names), None)
    if scale is None:
        return None
    format = BLOCK_FP8 if scale.endswith("_inv") else _BY_FLAG[requested or INT8.name]
    return _Scheme(format, _matching([".*"], []))


def _stored(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(config, "compression_config", None)


def _method(config: Any) -> Any:
    stored = _stored(config)
    if not isinstance(stored, dict):
        return stored
    return stored.get("quant_method", "modelopt" if "quant_algo" in stored else None)


def _declared(config: Any, names: Collection[str]) -> _Scheme | None:
    stored, method = _stored(config), _method(config)
    if not stored:
        return None
    readers: dict[str, Callable[[dict[str, Any]], _Scheme]] = {
        "fp8": lambda stored: _fp8(stored, names),
        "mxfp8": lambda stored: _fp8({"weight_block_size": _MX_BLOCK, **stored}, names),
        "fbgemm_fp8": lambda stored: _Scheme(FP8, _all_but(stored.get("modules_to_not_convert"))),
        "modelopt": _modelopt,
        "compressed-tensors": _compressed_tensors,
        "compressed_tensors": _compressed_tensors,
    }
    if not isinstance(method, str) or method not in readers:
        raise StartError(
            f"The checkpoint is quantized ({method}), which is not supported; aserve reads fp8, mxfp8, fbgemm_fp8, "
            "ModelOpt's FP8, compressed-tensors' FP8 and W8A8, Channel-INT8 and mxfp4."
        )
    try:
        return readers[method](stored)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise StartError(f"The config's quantization_config is malformed: {error}.") from error


def _fp8(stored: dict[str, Any], names: Collection[str]) -> _Scheme:
    _require(stored, "", fmt=("e4m3", None), expert_dtype=("fp8", None), activation_scheme=("dynamic", "static", None))
    # Where the entry is left out, transformers means its usual blocks, and AutoFP8 one scale for each matrix.
    usual = [SCALE_BLOCK, SCALE_BLOCK] if any(name.endswith("_scale_inv") for name in names) else None
    block = stored.get("weight_block_size", usual)
    applies_to = _all_but(stored.get("modules_to_not_convert") or stored.get("ignored_layers"))
    return _Scheme(_block_fp8(block) if block else _TENSOR_FP8, applies_to, _TENSOR_FP8)


def _block_fp8(block: Any) -> W8A8Format:
    sizes = tuple(map(int, block.split("x"))) if isinstance(block, str) else tuple(block)
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"a block is two positive numbers, not {block!r}")
    return BLOCK_FP8 if sizes == (SCALE_BLOCK, SCALE_BLOCK) else WidenedFP8(block=(sizes[0], sizes[1]))


def _all_but(modules: list[str] | None) -> Callable[[str], bool]:
    return _matching([".*"], [rf"(.*\.)?{re.escape(usual_name(module))}(\.|$)" for module in modules or []])


def _modelopt(stored: dict[str, Any]) -> _Scheme:
    formats = {
        "FP8": _TENSOR_FP8,
        "FP8_PER_CHANNEL_PER_TOKEN": FP8,
        "FP8_PB_WO": BLOCK_FP8,
        "MXFP8": _block_fp8(_MX_BLOCK),
    }
    algorithm = {"quant_algo": str(stored.get("quant_algo")).upper()}
    _require(algorithm, "", quant_algo=tuple(formats))
    skipped = stored.get("exclude_modules") or stored.get("ignore") or []
    patterns = [fnmatch.translate(usual_name(module)) for module in skipped]
    return _Scheme(formats[algorithm["quant_algo"]], _matching([".*"], patterns))


def _compressed_tensors(stored: dict[str, Any]) -> _Scheme:
    _require(stored, "", format=("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"))
    _require(stored.get("sparsity_config") or {}, "sparsity_config.", format=("dense", None))
    if stored.get("transform_config"):
        raise StartError("The checkpoint's quantization has a transform_config, which is not supported.")
    groups = stored.get("config_groups") or {}
    schemes = {_format_of(group, f"{name}.") for name, group in groups.items()}
    if len(schemes) != 1:
        raise StartError(f"The checkpoint's config_groups hold {len(schemes)} schemes, but aserve needs exactly one.")
    format = schemes.pop()
    targets = [target for group in groups.values() for target in group.get("targets") or ["Linear"]]
    applies_to = _matching(list(map(_pattern, targets)), list(map(_pattern, stored.get("ignore") or [])))
    return _Scheme(format, applies_to)


def _format_of(group: dict[str, Any], place: str) -> W8A8Format:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    _require(weights, f"{place}weights.", num_bits=(8,), type=("int", "float"), symmetric=(True, None))
    integer = weights["type"] == "int"
    strategies = ("channel", "tensor") if integer else ("channel", "tensor", "block", "group")
    _require(weights, f"{place}weights.", strategy=strategies)
    if inputs:
        _require(inputs, f"{place}input_activations.", num_bits=(8,), type=(weights["type"],), symmetric=(True, None))
    elif integer:
        raise StartError(f"The checkpoint's {place}input_activations is empty, but aserve runs int8 only as W8A8.")
    if weights["strategy"] == "group":
        return _block_fp8((1, weights.get("group_size")))
    if weights["strategy"] == "block":
        format = _block_fp8(weights.get("block_structure"))
        return WidenedFP8(block=(SCALE_BLOCK, SCALE_BLOCK)) if format is BLOCK_FP8 and not inputs else format
    if not inputs:  # The activations are meant to stay in 16 bits.
        return WidenedFP8(block=(1 if weights["strategy"] == "channel" else None, None))
    return replace(INT8 if integer else FP8, strategy=weights["strategy"])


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
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(usual_name(target))}$"


def _matching(wanted: list[str], skipped: list[str]) -> Callable[[str], bool]:
    accept, reject = ([re.compile(pattern) for pattern in patterns] for patterns in (wanted, skipped))

    def matches(name: str) -> bool:
        module = name.removesuffix(".weight")
        excluded = name.endswith(_KEPT_FLOAT) or any(pattern.match(module) for pattern in reject)
        return not excluded and any(pattern.match(module) for pattern in accept)

    return matches
