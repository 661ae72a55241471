from collections.abc import Mapping
from typing import Any

from torch import Tensor

from aserve.kernels.gemm.linear import fused_linear
from aserve.kernels.gemm.w8a8_linear import w8a8_linear
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.quant.matrix import common_format, empty_matrix, read_matrix
from aserve.layers.scope import Scope


class Linear:
    """The checkpoint's projections named in `outputs`, stacked into one product.

    The outputs or the inputs may be cut. With cut inputs the result is a partial sum, for the caller to finish.
    """

    def __init__(
        self, scope: Scope, inputs: int | Shard, outputs: Mapping[str, int | Shard], bias: bool = False
    ) -> None:
        names, cuts = [f"{name}.weight" for name in outputs], list(map(Shard.of, outputs.values()))
        heights = [size for cut in cuts for size in cut.sizes]
        matrix = empty_matrix(scope, common_format(scope, names), heights, Shard.of(inputs).size)
        for name, cut, part in zip(names, cuts, matrix.split([cut.size for cut in cuts]), strict=True):
            read_matrix(scope, name, part, inputs.columns if isinstance(inputs, Shard) else cut)
        self.weight, self.scales = matrix
        self.bias = _stack_biases(scope, dict(zip(outputs, cuts, strict=True))) if bias else None
        if isinstance(inputs, Shard):
            self.bias = scope.tp_group.once(self.bias)

    def __call__(
        self,
        x: Tensor,
        norm: RMSNorm | None = None,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """`residual + scale * gate(norm(x) @ weight.T + bias)`. The residual is consumed."""
        norm_weight, eps = (None, 0.0) if norm is None else (norm.norm_weight, norm.eps)
        options: dict[str, Any] = {
            "norm_weight": norm_weight,
            "eps": eps,
            "activation": activation,
            "residual": residual,
        }
        if self.scales is None:
            return fused_linear(x, self.weight, self.bias, scale=scale, **options)
        return w8a8_linear(x, self.weight, self.scales, self.bias, scale=scale, **options)

    def after_gate(
        self, x: Tensor, norm: RMSNorm | None, gate_up: "Linear", activation: str, residual: Tensor | None, scale: float
    ) -> Tensor:
        """`self(gate_up(x, norm, activation), residual, scale)`, with the gate fused where it costs least."""
        if self.scales is None:
            return self(gate_up(x, norm, activation=activation), residual=residual, scale=scale)
        return w8a8_linear(
            gate_up(x, norm), self.weight, self.scales, self.bias, input_gate=activation, residual=residual, scale=scale
        )


def _stack_biases(scope: Scope, outputs: Mapping[str, Shard]) -> Tensor:
    sizes = [cut.size for cut in outputs.values()]
    stacked = scope.empty(sum(sizes))
    for (name, cut), part in zip(outputs.items(), stacked.split(sizes), strict=True):
        scope.read_into(f"{name}.bias", part, cut.columns)
    return stacked
