from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.activation import apply_gate
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.quant.base import Fusion
from aserve.layers.scope import Scope

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "swigluoai": "swigluoai",
}


def kernel_activation(name: str) -> str:
    """From a config's spelling to the kernels'."""
    if name not in _ACTIVATIONS:
        raise StartError(f"The activation {name!r} is not supported; aserve knows {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


class GatedMLP:
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        intermediate_size: int,
        activation: str,
        *,
        bias: bool = False,
        fused: bool = False,
        names: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> None:
        """`fused` says that the checkpoint stores the gate and the up projection as one, under the first of `names`."""
        self.activation = kernel_activation(activation)
        self.tp_group = scope.tp_group
        shard = scope.tp_group.shard(intermediate_size, "channels of an MLP")
        outputs = {names[0]: shard + shard} if fused else {"gate_proj": shard, "up_proj": shard}
        self.gate_up_proj = Linear(scope, hidden_size, outputs, bias)
        self.down_proj = Linear(scope, shard, {names[1]: hidden_size}, bias)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return self.tp_group.all_reduce(self.partial_sum(x, norm, self.tp_group.on_first_rank(residual), scale))

    def partial_sum(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, scale: float) -> Tensor:
        """This rank's share of the result, before the all-reduce."""

        def gate_up(activation: str | None) -> Tensor:
            return self.gate_up_proj(x, norm, activation=activation)

        down = self.down_proj
        if down.lora is not None:
            return down(gate_up(self.activation), residual=residual, scale=scale)
        fusion = Fusion(bias=down.bias, residual=residual, scale=scale)
        return down.format.linear_after_gate(down.matrix, gate_up, self.activation, fusion)


class SquaredReluMLP:
    """It has no gate."""

    def __init__(self, scope: Scope, hidden_size: int, intermediate_size: int, bias: bool = False) -> None:
        self.tp_group = scope.tp_group
        shard = scope.tp_group.shard(intermediate_size, "channels of an MLP")
        self.up_proj = Linear(scope, hidden_size, {"up_proj": shard}, bias)
        self.down_proj = Linear(scope, shard, {"down_proj": hidden_size}, bias)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return self.tp_group.all_reduce(self.partial_sum(x, norm, self.tp_group.on_first_rank(residual), scale))

    def partial_sum(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, scale: float) -> Tensor:
        up = self.up_proj(x, norm)
        return self.down_proj(apply_gate(up, up, "relu2"), residual=residual, scale=scale)
