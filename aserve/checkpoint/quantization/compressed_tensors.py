"""The config of compressed-tensors, which llm-compressor writes."""

import re
from dataclasses import replace
from typing import Any

from aserve.checkpoint.quantization.fp8 import block_fp8
from aserve.checkpoint.quantization.scheme import Scheme, matching, read_group_size, require, selecting
from aserve.checkpoint.tensors import usual_name
from aserve.errors import StartError
from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.kernels.weight_only.layout import NVFP4_GROUP
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.integer import PackQuantizedFormat
from aserve.layers.quant.nvfp4 import COMPRESSED_NVFP4
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, INT8
from aserve.layers.quant.widened import WidenedFP8

_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FORMATS = (*_UNPACKED, "pack-quantized", "nvfp4-pack-quantized")


def read_compressed_tensors(stored: dict[str, Any]) -> Scheme:
    require(stored, "", format=(*_FORMATS, "mixed-precision"))
    require(stored.get("sparsity_config") or {}, "sparsity_config.", format=("dense", None))
    if stored.get("transform_config"):
        raise StartError("The checkpoint's quantization has a transform_config, which is not supported.")
    groups = stored.get("config_groups") or {}
    if not groups:
        raise StartError("The checkpoint's config_groups hold 0 schemes, so nothing says how it is quantized.")
    formats = {
        target: _format_of({**group, "format": group.get("format") or stored["format"]}, f"{name}.")
        for name, group in groups.items()
        for target in group.get("targets") or ["Linear"]
    }
    # A module's full name outranks a regular expression, and that outranks a class.
    targets = sorted(formats, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    rules = tuple((matching([_pattern(target)]), formats[target]) for target in targets)
    return Scheme(rules, selecting(map(_pattern, targets), map(_pattern, stored.get("ignore") or [])))


def _format_of(group: dict[str, Any], place: str) -> WeightFormat:
    require(group, place, format=_FORMATS)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if group["format"] in _UNPACKED:
        return _eight_bit(weights, inputs, place)
    if group["format"] == "nvfp4-pack-quantized":  # Activations of 4 bits need Blackwell, so they stay in 16.
        require(weights, f"{place}weights.", num_bits=(4,), type=("float",), group_size=(NVFP4_GROUP,))
        return COMPRESSED_NVFP4
    if inputs:
        raise StartError(f"The checkpoint has {place}input_activations, but aserve runs packed integers only as WnA16.")
    place += "weights."
    require(weights, place, num_bits=(4, 8), type=("int",), strategy=("group", "channel"))
    group_size = read_group_size(weights.get("group_size"), place) if weights["strategy"] == "group" else None
    act_order = group_size is not None and weights.get("actorder") in (True, "group", "dynamic")
    bits, symmetric = weights["num_bits"], weights.get("symmetric") is not False
    return PackQuantizedFormat(f"w{bits}a16", bits, group_size, symmetric, act_order)


def _eight_bit(weights: dict[str, Any], inputs: dict[str, Any] | None, place: str) -> WeightFormat:
    require(weights, f"{place}weights.", num_bits=(8,), type=("int", "float"), symmetric=(True, None))
    integer = weights["type"] == "int"
    strategies = ("channel", "tensor") if integer else ("channel", "tensor", "block", "group")
    require(weights, f"{place}weights.", strategy=strategies)
    if inputs:
        require(inputs, f"{place}input_activations.", num_bits=(8,), type=(weights["type"],), symmetric=(True, None))
    elif integer:
        raise StartError(f"The checkpoint's {place}input_activations is empty, but aserve runs W8A16 only if packed.")
    if weights["strategy"] == "group":
        return block_fp8((1, weights.get("group_size")))
    if weights["strategy"] == "block":
        format = block_fp8(weights.get("block_structure"))
        return WidenedFP8(block=(SCALE_BLOCK, SCALE_BLOCK)) if format is BLOCK_FP8 and not inputs else format
    if not inputs:  # The activations are meant to stay in 16 bits.
        return WidenedFP8(block=(1 if weights["strategy"] == "channel" else None, None))
    return replace(INT8 if integer else FP8, strategy=weights["strategy"])


def _pattern(target: str) -> str:
    """compressed-tensors names modules by class, by regular expression or in full."""
    if target == "Linear":
        return ".*"
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(usual_name(target))}$"
