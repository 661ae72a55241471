from collections.abc import Mapping
from typing import Any

from torch import Tensor

from aserve.kernels.gemm.linear import project
from aserve.kernels.gemm.w8a8_linear import project_scaled
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Cut
from aserve.layers.quant.matrix import common_format, empty_matrix, read_matrix
from aserve.layers.scope import Scope


class Linear:
    """The checkpoint's projections named in `outputs`, stacked into one product.

    The outputs or the inputs may be cut. With cut inputs the result is a partial sum, for the caller to finish.
    """

    def __init__(self, scope: Scope, inputs: int | Cut, outputs: Mapping[str, int | Cut], bias: bool = False) -> None:
        names, cuts = [f"{name}.weight" for name in outputs], list(map(Cut.of, outputs.values()))
        heights = [size for cut in cuts for size in cut.sizes]
        matrix = empty_matrix(scope, common_format(scope, names), heights, Cut.of(inputs).size)
        for name, cut, part in zip(names, cuts, matrix.split([cut.size for cut in cuts]), strict=True):
            read_matrix(scope, name, part, inputs.columns if isinstance(inputs, Cut) else cut)
        self.weight, self.scales = matrix
        self.bias = _stack_biases(scope, dict(zip(outputs, cuts, strict=True))) if bias else None
        if isinstance(inputs, Cut):
            self.bias = scope.group.once(self.bias)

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
        gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
        options: dict[str, Any] = {"gain": gain, "eps": eps, "activation": activation, "residual": residual}
        if self.scales is None:
            return project(x, self.weight, self.bias, scale=scale, **options)
        return project_scaled(x, self.weight, self.scales, self.bias, scale=scale, **options)

    def after_gate(
        self, x: Tensor, norm: RMSNorm | None, gate_up: "Linear", activation: str, residual: Tensor | None, scale: float
    ) -> Tensor:
        """`self(gate_up(x, norm, activation), residual, scale)`, with the gate fused where it costs least."""
        if self.scales is None:
            return self(gate_up(x, norm, activation=activation), residual=residual, scale=scale)
        return project_scaled(
            gate_up(x, norm), self.weight, self.scales, self.bias, input_gate=activation, residual=residual, scale=scale
        )


def _stack_biases(scope: Scope, outputs: Mapping[str, Cut]) -> Tensor:
    sizes = [cut.size for cut in outputs.values()]
    stacked = scope.empty(sum(sizes))
    for (name, cut), part in zip(outputs.items(), stacked.split(sizes), strict=True):
        scope.read_into(f"{name}.bias", part, cut.columns)
    return stacked
