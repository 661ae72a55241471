from collections.abc import Mapping

from torch import Tensor

from aserve.kernels.linear import project
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope


class Linear:
    """The checkpoint's projections named in `outputs`, stacked into one product."""

    def __init__(self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> None:
        self.weight = _stack(scope, "weight", outputs, inputs)
        self.bias = _stack(scope, "bias", outputs) if bias else None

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
        return project(
            x, self.weight, self.bias, gain=gain, eps=eps, activation=activation, residual=residual, scale=scale
        )


def _stack(scope: Scope, kind: str, outputs: Mapping[str, int], *trailing: int) -> Tensor:
    stacked = scope.empty(sum(outputs.values()), *trailing)
    for name, part in zip(outputs, stacked.split(list(outputs.values())), strict=True):
        scope.read_into(f"{name}.{kind}", part)
    return stacked
