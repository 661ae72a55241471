"""W8A8: int8 or FP8 weights with float32 scales. Activations are quantized to the same type as they come."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from aserve.kernels.gemm.quantize import SCALE_BLOCK, dequantize, reference_quantize
from aserve.kernels.gemm.w8a8_linear import w8a8_linear
from aserve.kernels.launch import cdiv
from aserve.kernels.moe.w8a8_experts import reference_w8a8_experts, triton_w8a8_experts
from aserve.layers.parallel import COLUMNS, ROWS, IndivisibleError, Shard
from aserve.layers.quant.base import Allocate, ExpertWeights, Fusion, Matrix, Routed, WeightFormat, expert_output
from aserve.layers.weights import Source, Tensors, copy_matrix

_QUANTIZED_AT_ONCE = 1 << 25  # Elements; quantizing takes a few float32 copies of them.
_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)


def scale_factors(stored: Tensor) -> Tensor:
    """Scales that are powers of two may be stored as their exponents, in E8M0."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype in _EXPONENT_TYPES else stored).float()


@dataclass(frozen=True)
class W8A8Format(WeightFormat):
    """A matrix is its codes [..., out_features, in_features] and its scales [..., runs of rows, column blocks].

    In memory, a scale for the whole tensor is repeated for each row, so that q, k and v can share one product.
    """

    name: str
    dtype: torch.dtype
    strategy: Literal["channel", "tensor", "block"] = "channel"  # What one stored scale covers.

    def scale_shape(self, output_sizes: Sequence[int], in_features: int) -> tuple[int, int]:
        """A block's rows are cut into runs so short that none straddles two of the stacked projections."""
        if self.strategy != "block":
            return sum(output_sizes), 1
        return sum(output_sizes) // math.gcd(SCALE_BLOCK, *output_sizes), cdiv(in_features, SCALE_BLOCK)

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        in_features = Shard.of(inputs).size
        codes = empty(*experts, sum(output_sizes), in_features, dtype=self.dtype)
        return codes, empty(*experts, *self.scale_shape(output_sizes, in_features), dtype=torch.float32)

    def can_split_inputs(self, in_features: int) -> bool:
        return self.strategy != "block" or in_features % SCALE_BLOCK == 0

    def check_shard(self, name: str, shard: Shard) -> None:
        if shard.dim == COLUMNS and shard.size < shard.whole and not self.can_split_inputs(shard.size):
            raise IndivisibleError(f"each rank's {shard.size} columns of {name} split its FP8 blocks of {SCALE_BLOCK}")

    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...] | None:
        spellings = (f"{weight.name}_scale", f"{weight.name}_scale_inv")  # Both hold a factor, despite the "inv".
        scale_name = next((name for name in spellings if name in tensors), None)
        if scale_name is None:
            return None
        *experts, out_features, in_features = weight.shape
        scale, shape = tensors[scale_name], self.stored_scale_shape(out_features, in_features)
        if self.strategy == "tensor" and experts and scale.shape[1:] == (2, 1):  # For the gate half and the up half.
            shape = (2, 1)
        dtype = scale.dtype if scale.dtype in _EXPONENT_TYPES else torch.float32
        return weight._replace(dtype=self.dtype), Source(scale_name, (*experts, *shape), dtype, is_scale=True)

    def stored_scale_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        return {
            "tensor": (1, 1),
            "channel": (out_features, 1),
            "block": (cdiv(out_features, SCALE_BLOCK), cdiv(in_features, SCALE_BLOCK)),
        }[self.strategy]

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        codes, scales = matrix
        copy_matrix(codes, stored[0])
        scales.copy_(self._shard_scales(shard, stored, rows_per_scale=codes.shape[ROWS] // scales.shape[ROWS]))

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        return dequantize(stored[0], self._shard_scales(shard, stored, rows_per_scale=1).float())

    def _shard_scales(self, shard: Shard, stored: Sequence[Tensor], rows_per_scale: int) -> Tensor:
        """From the scales of the whole stored matrix, those for each run of rows of this rank's shard."""
        codes, scales = stored[0], scale_factors(stored[1])
        if self.strategy == "tensor" and scales.shape[ROWS] == 2:
            return scales.repeat_interleave(codes.shape[ROWS] // 2, ROWS)
        if self.strategy == "channel" and shard.dim == ROWS:
            return shard.select(scales)
        if self.strategy != "block":  # Ranks that split a row all take its scale.
            return scales
        row_spans = shard.spans
        if shard.dim == COLUMNS:
            row_spans = (range(codes.shape[ROWS]),)
            scales = scales.narrow(COLUMNS, shard.spans[0].start // SCALE_BLOCK, cdiv(shard.size, SCALE_BLOCK))
        return scales[..., [row // SCALE_BLOCK for span in row_spans for row in span[::rows_per_scale]], :]

    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        codes, scales = matrix
        if weight.dim() > 2:
            for expert in range(len(weight)):
                self.quantize((codes[expert], scales[expert]), weight[expert])
            return
        rows_per_scale = len(codes) // len(scales)
        runs = max(_QUANTIZED_AT_ONCE // (rows_per_scale * weight.shape[1]), 1)
        for first in range(0, len(scales), runs):
            rows = slice(first * rows_per_scale, (first + runs) * rows_per_scale)
            quantized = reference_quantize(weight[rows], self.dtype, scales.shape[1], run=rows_per_scale)
            codes[rows], scales[first : first + runs] = quantized

    def linear(self, matrix: Matrix, x: Tensor, fusion: Fusion, input_gate: str | None = None) -> Tensor:
        codes, scales = matrix
        return w8a8_linear(
            x,
            codes,
            scales,
            fusion.bias,
            norm_weight=fusion.norm_weight,
            eps=fusion.eps,
            input_gate=input_gate,
            activation=fusion.activation,
            residual=fusion.residual,
            scale=fusion.scale,
        )

    def linear_after_gate(
        self, matrix: Matrix, gate_up: Callable[[str | None], Tensor], activation: str, fusion: Fusion
    ) -> Tensor:
        """The kernel that quantizes the input applies the gate on the way, which saves a launch."""
        return self.linear(matrix, gate_up(None), fusion, input_gate=activation)

    def experts(self, weights: ExpertWeights, x: Tensor, routed: Routed, activation: str, fusion: Fusion) -> Tensor:
        out = expert_output(x, fusion)
        run = triton_w8a8_experts if x.is_cuda else reference_w8a8_experts
        run(
            out,
            x,
            routed.topk_ids,
            routed.topk_weights,
            [*weights.gate_up, *weights.down],
            routed.num_shared,
            activation,
            accumulate=fusion.residual is not None,
            scale=fusion.scale,
            gate_up_bias=weights.gate_up_bias,
            down_bias=weights.down_bias,
        )
        return out


INT8 = W8A8Format("w8a8_int8", torch.int8)
FP8 = W8A8Format("fp8", torch.float8_e4m3fn)
BLOCK_FP8 = W8A8Format("block fp8", torch.float8_e4m3fn, "block")
