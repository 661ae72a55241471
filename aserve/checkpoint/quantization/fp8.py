"""The config of `quant_method` fp8, as DeepSeek, transformers and AutoFP8 write it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from aserve.checkpoint.quantization.scheme import Scheme, all_but, require
from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, W8A8Format
from aserve.layers.quant.widened import WidenedFP8

TENSOR_FP8 = replace(FP8, strategy="tensor")
MX_BLOCK = (1, 32)


def read_fp8(stored: dict[str, Any], names: Collection[str]) -> Scheme:
    require(stored, "", fmt=("e4m3", None), expert_dtype=("fp8", None), activation_scheme=("dynamic", "static", None))
    # Where the entry is left out, transformers means its usual blocks, and AutoFP8 one scale for each matrix.
    usual = [SCALE_BLOCK, SCALE_BLOCK] if any(name.endswith("_scale_inv") for name in names) else None
    block = stored.get("weight_block_size", usual)
    applies_to = all_but(stored.get("modules_to_not_convert") or stored.get("ignored_layers"))
    return Scheme.of(block_fp8(block) if block else TENSOR_FP8, applies_to)._replace(embedding_format=TENSOR_FP8)


def block_fp8(block: Any) -> W8A8Format:
    sizes = tuple(map(int, block.split("x"))) if isinstance(block, str) else tuple(block)
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"a block is two positive numbers, not {block!r}")
    return BLOCK_FP8 if sizes == (SCALE_BLOCK, SCALE_BLOCK) else WidenedFP8(block=(sizes[0], sizes[1]))
