"""How 8-bit weights are held, and which of a model's matrices are held so."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.kernels.launch import cdiv


@dataclass(frozen=True)
class WeightFormat:
    """Codes times float32 scales: one scale for each row, or for each square block. Activations follow suit."""

    name: str
    dtype: torch.dtype
    blocked: bool = False

    def scale_shape(self, parts: Iterable[int], depth: int) -> tuple[int, int]:
        """For matrices of these heights, stacked. Blocks are cut into runs of rows that straddle no two parts."""
        heights = list(parts)
        if not self.blocked:
            return sum(heights), 1
        return sum(heights) // math.gcd(SCALE_BLOCK, *heights), cdiv(depth, SCALE_BLOCK)


INT8 = WeightFormat("w8a8_int8", torch.int8)
FP8 = WeightFormat("fp8", torch.float8_e4m3fn)
BLOCK_FP8 = WeightFormat("block fp8", torch.float8_e4m3fn, blocked=True)


@dataclass(frozen=True)
class Quantization:
    format: WeightFormat
    converts: Callable[[str], bool]  # Whether the float matrix of this name is quantized as it loads.
    per_tensor: bool = False  # The checkpoint has one scale for each matrix.
