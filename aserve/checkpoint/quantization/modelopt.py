"""ModelOpt's config, from config.json or hf_quant_config.json."""

import fnmatch
from typing import Any

from aserve.checkpoint.quantization.fp8 import MX_BLOCK, TENSOR_FP8, block_fp8
from aserve.checkpoint.quantization.scheme import Scheme, matching, require, selecting
from aserve.checkpoint.tensors import usual_name
from aserve.kernels.weight_only.layout import NVFP4_GROUP
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.nvfp4 import MODELOPT_NVFP4
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8

_FORMATS = {
    "FP8": TENSOR_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": BLOCK_FP8,
    "MXFP8": block_fp8(MX_BLOCK),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}


def read_modelopt(stored: dict[str, Any]) -> Scheme:
    skipped = [_pattern(module) for module in stored.get("exclude_modules") or stored.get("ignore") or []]
    if str(stored.get("quant_algo")).upper() != "MIXED_PRECISION":
        return Scheme.of(_format_of(stored, ""), selecting([".*"], skipped))
    modules: dict[WeightFormat, list[str]] = {}
    for module, entry in (stored.get("quantized_layers") or {}).items():
        # An entry may stand for all the matrices below it, such as a layer's experts.
        modules.setdefault(_format_of(entry, f"{module}."), []).extend(map(_pattern, (module, f"{module}.*")))
    if not modules:
        raise ValueError("MIXED_PRECISION needs quantized_layers")
    rules = tuple((matching([_any_of(patterns)]), format) for format, patterns in modules.items())
    return Scheme(rules, selecting(map(_any_of, modules.values()), skipped))


def _format_of(entry: dict[str, Any], place: str) -> WeightFormat:
    algorithm = str(entry.get("quant_algo")).upper()
    require({"quant_algo": algorithm}, place, quant_algo=tuple(_FORMATS))
    if _FORMATS[algorithm] is MODELOPT_NVFP4:
        require(entry, place, group_size=(NVFP4_GROUP, None))
    return _FORMATS[algorithm]


def _pattern(module: str) -> str:
    return fnmatch.translate(usual_name(module))


def _any_of(patterns: list[str]) -> str:
    """One expression is faster than thousands."""
    return "|".join(patterns)
