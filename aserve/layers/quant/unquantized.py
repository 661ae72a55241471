"""Float weights, in the model's dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from aserve.kernels.gemm.linear import fused_linear
from aserve.kernels.moe.experts import fused_experts
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Allocate, Fusion, Matrix, Routed, WeightFormat
from aserve.layers.weights import Source, Tensors


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    name: str = "float"

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], in_features: int, *experts: int) -> Matrix:
        return (empty(*experts, sum(output_sizes), in_features),)

    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...]:
        return (weight,)

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        matrix[0].copy_(stored[0])

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        return stored[0]

    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        matrix[0].copy_(weight)

    def linear(self, matrix: Matrix, x: Tensor, fusion: Fusion) -> Tensor:
        return fused_linear(
            x,
            matrix[0],
            fusion.bias,
            norm_weight=fusion.norm_weight,
            eps=fusion.eps,
            activation=fusion.activation,
            residual=fusion.residual,
            scale=fusion.scale,
        )

    def experts(
        self, gate_up: Matrix, down: Matrix, x: Tensor, routed: Routed, activation: str, fusion: Fusion
    ) -> Tensor:
        topk_ids, topk_weights, num_shared = routed
        return fused_experts(
            x, topk_ids, topk_weights, gate_up[0], down[0], num_shared, activation, fusion.residual, fusion.scale
        )


FLOAT = FloatFormat()
