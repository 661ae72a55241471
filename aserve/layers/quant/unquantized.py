"""Float weights, in the model's dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from aserve.kernels.gemm.linear import fused_linear
from aserve.kernels.moe.experts import reference_fused_experts, triton_fused_experts
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Allocate, ExpertWeights, Fusion, Matrix, Routed, WeightFormat, expert_output
from aserve.layers.weights import Source, Tensors, copy_matrix


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    name: str = "float"

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        return (empty(*experts, sum(output_sizes), Shard.of(inputs).size),)

    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...]:
        return (weight,)

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        copy_matrix(matrix[0], stored[0])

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

    def experts(self, weights: ExpertWeights, x: Tensor, routed: Routed, activation: str, fusion: Fusion) -> Tensor:
        out = expert_output(x, fusion)
        run = triton_fused_experts if x.is_cuda else reference_fused_experts
        run(
            out,
            x,
            routed.topk_ids,
            routed.topk_weights,
            weights.gate_up[0],
            weights.down[0],
            routed.num_shared,
            activation,
            accumulate=fusion.residual is not None,
            scale=fusion.scale,
            gate_up_bias=weights.gate_up_bias,
            down_bias=weights.down_bias,
        )
        return out


FLOAT = FloatFormat()
