from collections.abc import Mapping
from typing import Any

from torch import Tensor

from aserve.kernels.linear import project
from aserve.kernels.scaled_linear import project_scaled
from aserve.layers.matrix import common_format, empty_matrix, read_matrix
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope


class Linear:
    """The checkpoint's projections named in `outputs`, stacked into one product."""

    def __init__(self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> None:
        names, heights = [f"{name}.weight" for name in outputs], list(outputs.values())
        matrix = empty_matrix(scope, common_format(scope, names), heights, inputs)
        for name, part in zip(names, matrix.split(heights), strict=True):
            read_matrix(scope, name, part)
        self.weight, self.scales = matrix
        self.bias = _stack_biases(scope, outputs) if bias else None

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


def _stack_biases(scope: Scope, outputs: Mapping[str, int]) -> Tensor:
    stacked = scope.empty(sum(outputs.values()))
    for name, part in zip(outputs, stacked.split(list(outputs.values())), strict=True):
        scope.read_into(f"{name}.bias", part)
    return stacked
