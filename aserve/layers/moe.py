"""A mixture of experts. Shared experts are cut to the routed ones' width and become experts that every token takes."""

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.experts import mix_experts
from aserve.kernels.routing import Routing, route
from aserve.layers.mlp import kernel_activation
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope


class MixtureOfExperts:
    def __init__(
        self,
        scope: Scope,
        hidden: int,
        width: int,
        experts: int,
        activation: str,
        routing: Routing,
        *,
        biased: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        _check(routing, experts)
        self.routing = routing
        self.activation = kernel_activation(activation)
        self.router = scope.read("gate.weight", experts, hidden)
        self.bias = scope.read("gate.e_score_correction_bias", experts, dtype=torch.float32) if biased else None
        self.gate_up = scope.empty(experts + routing.shared, 2 * width, hidden)
        self.down = scope.empty(experts + routing.shared, hidden, width)

        if scope.has(f"experts.0.{names[0]}.weight"):
            for index in range(experts):
                for name, part in zip(names, (*self.gate_up[index].chunk(2), self.down[index]), strict=True):
                    scope.read_into(f"experts.{index}.{name}.weight", part)
        else:
            scope.read_into("experts.gate_up_proj", self.gate_up[:experts])
            scope.read_into("experts.down_proj", self.down[:experts])

        if shared := routing.shared:
            gate, up, down = (f"shared_experts.{name}.weight" for name in names)
            for name, part in zip((gate, up), self.gate_up[experts:].chunk(2, dim=1), strict=True):
                part.copy_(scope.read(name, shared * width, hidden).view(shared, width, hidden))
            self.down[experts:].transpose(0, 1).copy_(scope.read(down, hidden, shared * width).view(hidden, shared, -1))

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        normed, chosen, weights = route(x, norm.gain, norm.eps, self.router, self.bias, batch.rows, self.routing)
        return mix_experts(
            normed, chosen, weights, self.gate_up, self.down, self.routing.shared, self.activation, residual, scale
        )


def _check(routing: Routing, experts: int) -> None:
    size, rest = divmod(experts, routing.groups)
    if rest or size < routing.group_leaders or routing.kept_groups > routing.groups:
        raise StartError(
            f"The config's {experts} experts do not form {routing.groups} groups (n_group) "
            f"of which {routing.kept_groups} can be kept (topk_group)."
        )
    if routing.shared < 0:
        raise StartError(f"The config's n_shared_experts is {routing.shared}, but it cannot be negative.")
    if not routing.top_k or routing.top_k > routing.kept_groups * size:
        raise StartError(
            f"The config's num_experts_per_tok is {routing.top_k}, "
            f"but a token has {routing.kept_groups * size} experts to choose from."
        )
