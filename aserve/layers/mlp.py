from torch import Tensor

from aserve.errors import StartError
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def kernel_activation(name: str) -> str:
    """From a config's spelling to the kernels'."""
    if name not in _ACTIVATIONS:
        raise StartError(f"The activation {name!r} is not supported; aserve knows {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


class GatedMLP:
    def __init__(
        self, scope: Scope, hidden: int, width: int, activation: str, *, bias: bool = False, fused: bool = False
    ) -> None:
        self.activation = kernel_activation(activation)
        self.tp_group = scope.tp_group
        own = scope.tp_group.cut(width, "channels of an MLP")
        parts = {"gate_up_proj": own + own} if fused else {"gate_proj": own, "up_proj": own}
        self.gate_up = Linear(scope, hidden, parts, bias)
        self.down = Linear(scope, own, {"down_proj": hidden}, bias)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        return self.tp_group.all_reduce(self.partial_sum(x, norm, self.tp_group.once(residual), scale))

    def partial_sum(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, scale: float) -> Tensor:
        return self.down.after_gate(x, norm, self.gate_up, self.activation, residual, scale)
