"""Works out a model's weight formats from its config, the names of its tensors and --quantization."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from aserve.checkpoint.quantization.compressed_tensors import read_compressed_tensors
from aserve.checkpoint.quantization.fp8 import MX_BLOCK, read_fp8
from aserve.checkpoint.quantization.gptq import read_awq, read_gptq
from aserve.checkpoint.quantization.modelopt import read_modelopt
from aserve.checkpoint.quantization.scheme import Scheme, all_but
from aserve.errors import StartError
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.mxfp4 import MXFP4
from aserve.layers.quant.scheme import UNQUANTIZED, Quantization
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, INT8, W8A8Format
from aserve.layers.quant.weight_only import WeightOnlyFormat
from aserve.layers.quant.widened import WidenedFP8

_CONVERTS_TO = {format.name: format for format in (INT8, FP8)}
_WEIGHT_ONLY_FLAGS = ("awq", "gptq", "moe_wna16")
_MXFP4_WEIGHTS = ("experts.gate_up_proj", "experts.down_proj")
# The ends of names that only a quantized weight has beside it, or in its place.
_MARK = re.compile(r"(?<=proj)_scale(_inv)?$|\.(weight_(scale(_inv|_2)?|packed|global_scale)|qweight|qzeros|scales)$")


def find_quantization(config: Any, requested: str | None, names: Collection[str]) -> Quantization:
    """`names` are the stored tensors, if they are known. Without them, only the config and the flag decide."""
    method = _method(config)
    if method == "mxfp4":
        if config.model_type != "gpt_oss":
            raise StartError("The checkpoint is quantized (mxfp4), which aserve reads only in the layout of gpt-oss.")
        if any(name.endswith("_blocks") for name in names) or not names:
            return _mxfp4(requested)
        config = None  # A copy in float may have kept the entry.
    scheme = _declared(config, names)
    if requested and requested not in _CONVERTS_TO:
        _check_named(requested, method, scheme)
        requested = None
    scheme = scheme or _detected(names, requested)
    if scheme is None:
        return Scheme.of(_CONVERTS_TO[requested], all_but([])).quantization() if requested else UNQUANTIZED
    if requested:
        scheme = scheme.converted(lambda format: _as_requested(format, requested))
    if not names:
        return scheme.quantization()
    quantized = {_weight_of(name) for name in names if _MARK.search(name)}
    if not quantized:
        raise StartError(
            f"The config says that the checkpoint is {scheme.formats[0].name}, but it has no weight_scale, "
            "weight_scale_inv or qweight tensors; if its weights are float, remove quantization_config."
        )
    return scheme.as_stored(quantized, set(names)).quantization()


def check_same_packing(live: Any, other: Any) -> None:
    """For two configs. Packed tensors do not show how they are meant: GPTQ's versions differ by one in every zero."""
    ours, theirs = (_packed_formats(config) for config in (live, other))
    if unknown := [format for format in theirs if format not in ours]:
        raise StartError(
            f"The checkpoint is {unknown[0].name} with other settings than the running model's quantization_config."
        )


def _packed_formats(config: Any) -> list[WeightFormat]:
    scheme = None if _method(config) == "mxfp4" else _declared(config, ())
    return [format for format in scheme.formats if isinstance(format, WeightOnlyFormat)] if scheme else []


def _weight_of(mark: str) -> str:
    """Stacked experts have no ".weight" in their names."""
    module = _MARK.sub("", mark)
    return f"{module}.weight" if mark[len(module)] == "." else module


def _check_named(requested: str, method: Any, scheme: Scheme | None) -> None:
    """Such a flag only names the checkpoint's method. Repositories that are called AWQ often hold another one."""
    is_weight_only = scheme is not None and any(isinstance(format, WeightOnlyFormat) for format in scheme.formats)
    if str(method).replace("_", "-") != requested.replace("_", "-") and not (
        is_weight_only and requested in _WEIGHT_ONLY_FLAGS
    ):
        raise StartError(
            f"--quantization is {requested}, but the checkpoint is {method or 'not declared as that'}; "
            f"drop the flag, or convert float weights with {' or '.join(_CONVERTS_TO)}."
        )


def _as_requested(format: WeightFormat, requested: str) -> WeightFormat:
    if not (isinstance(format, W8A8Format) and format.dtype == _CONVERTS_TO[requested].dtype):
        raise StartError(f"--quantization is {requested}, but the checkpoint is {format.name}; drop the flag.")
    return replace(format, target=FP8) if isinstance(format, WidenedFP8) else format


def _mxfp4(requested: str | None) -> Quantization:
    if requested not in (None, MXFP4.name):
        raise StartError(f"--quantization is {requested}, but the checkpoint is mxfp4; drop the flag.")
    return Quantization(MXFP4.name, lambda name: MXFP4 if name.endswith(_MXFP4_WEIGHTS) else FLOAT)


def _detected(names: Collection[str], requested: str | None) -> Scheme | None:
    """Channel-INT8 checkpoints say nothing in their config."""
    if packed := next((name for name in names if name.endswith((".qweight", ".weight_packed"))), None):
        raise StartError(f"The checkpoint holds {packed}, but no quantization_config says how it is packed.")
    scale = next((name for name in names if name.removesuffix("_inv").endswith(("weight_scale", "proj_scale"))), None)
    if scale is None:
        return None
    return Scheme.of(BLOCK_FP8 if scale.endswith("_inv") else _CONVERTS_TO[requested or INT8.name], all_but([]))


def _stored(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(config, "compression_config", None)


def _method(config: Any) -> Any:
    stored = _stored(config)
    if not isinstance(stored, dict):
        return stored
    method = stored.get("quant_method", "modelopt" if "quant_algo" in stored else None)
    return method.lower() if isinstance(method, str) else method


def _declared(config: Any, names: Collection[str]) -> Scheme | None:
    stored, method = _stored(config), _method(config)
    if not stored:
        return None
    readers: dict[str, Callable[[dict[str, Any]], Scheme]] = {
        "awq": read_awq,
        "gptq": read_gptq,
        "fp8": lambda stored: read_fp8(stored, names),
        "mxfp8": lambda stored: read_fp8({"weight_block_size": MX_BLOCK, **stored}, names),
        "fbgemm_fp8": lambda stored: Scheme.of(FP8, all_but(stored.get("modules_to_not_convert"))),
        "modelopt": read_modelopt,
        "compressed-tensors": read_compressed_tensors,
        "compressed_tensors": read_compressed_tensors,
    }
    if not isinstance(method, str) or method not in readers:
        raise StartError(
            f"The checkpoint is quantized ({method}), which is not supported; use the float model, or a copy in AWQ, "
            "GPTQ, compressed-tensors, FP8 or NVFP4."
        )
    try:
        return readers[method](stored)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise StartError(f"The config's quantization_config is malformed: {error}.") from error
