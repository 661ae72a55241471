"""A mixture of experts. Shared experts are cut to the routed ones' width and become experts that every token takes."""

from itertools import chain

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.gemm.quantize import SCALE_BLOCK
from aserve.kernels.moe.experts import fused_experts
from aserve.kernels.moe.routing import Routing, route
from aserve.kernels.moe.w8a8_experts import w8a8_experts
from aserve.layers.mlp import GatedMLP, kernel_activation
from aserve.layers.norm import RMSNorm
from aserve.layers.quant.formats import WeightFormat
from aserve.layers.quant.matrix import Matrix, common_format, empty_matrix, read_float, read_matrix
from aserve.layers.scope import Scope

_FUSED = ("experts.gate_up_proj", "experts.down_proj")


class FusedMoE:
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
        self.activation = kernel_activation(activation)
        self.tp_group = scope.tp_group
        own = scope.tp_group.cut(width, "channels of an expert")
        self.router = read_float(scope, "gate.weight", experts, hidden)
        self.bias = scope.read("gate.e_score_correction_bias", experts, dtype=torch.float32) if biased else None

        parts = [[f"experts.{index}.{name}.weight" for name in names] for index in range(experts)]
        separate = scope.has(parts[0][0])
        format = common_format(scope, chain(*parts) if separate else _FUSED if scope.has(_FUSED[0]) else parts[0])
        shared_names = [f"shared_experts.{name}.weight" for name in names]
        self.shared_mlp = None
        if routing.shared:
            splits_a_block = format is not None and format.blocked and routing.shared > 1 and own.size % SCALE_BLOCK
            if splits_a_block or common_format(scope, shared_names) != format:
                self.shared_mlp = GatedMLP(scope / "shared_experts", hidden, routing.shared * width, activation)
                routing = routing._replace(shared=0)
        self.routing = routing

        gate_up = empty_matrix(scope, format, [own.size] * 2, hidden, experts + routing.shared)
        down = empty_matrix(scope, format, [hidden], own.size, experts + routing.shared)
        (self.gate_up, self.gate_up_scales), (self.down, self.down_scales) = gate_up, down
        stacks = [*gate_up.split([own.size] * 2), down]
        if separate:
            cuts = (own, own, own.columns)
            for index, expert in enumerate(parts):
                for name, stack, cut in zip(expert, stacks, cuts, strict=True):
                    read_matrix(scope, name, stack.select(index), cut)
        else:
            for name, stack, cut in zip(_FUSED, (gate_up, down), (own + own, own.columns), strict=True):
                read_matrix(scope, name, stack.select(slice(experts)), cut)
        if routing.shared:
            _cut_shared(scope, format, shared_names, [stack.select(slice(experts, None)) for stack in stacks])

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        normed, chosen, weights = route(x, norm.norm_weight, norm.eps, self.router, self.bias, batch.rows, self.routing)
        rest = (self.routing.shared, self.activation, self.tp_group.once(residual), scale)
        if self.gate_up_scales is None or self.down_scales is None:
            out = fused_experts(normed, chosen, weights, self.gate_up, self.down, *rest)
        else:
            gate_up, down = (self.gate_up, self.gate_up_scales), (self.down, self.down_scales)
            out = w8a8_experts(normed, chosen, weights, gate_up, down, *rest)
        return self.tp_group.all_reduce(
            out if self.shared_mlp is None else self.shared_mlp.partial_sum(normed, None, out, scale)
        )


def _cut_shared(scope: Scope, format: WeightFormat | None, names: list[str], stacks: list[Matrix]) -> None:
    """Gate and up are cut by rows, and down by columns."""
    shared, width, hidden = stacks[0].values.shape
    own = scope.tp_group.cut(shared * width * scope.tp_group.size, "channels of the shared experts")
    for name, stack in zip(names[:2], stacks, strict=False):
        read_matrix(scope, name, whole := empty_matrix(scope, format, [width] * shared, hidden), own)
        for target, source in zip(stack, whole, strict=True):
            if target is not None and source is not None:
                target.copy_(source.view(target.shape))
    read_matrix(scope, names[2], whole := empty_matrix(scope, format, [hidden], shared * width), own.columns)
    for target, source in zip(stacks[2], whole, strict=True):
        if target is not None and source is not None:  # A scale for the whole row goes to each of its pieces.
            target.transpose(0, 1).copy_(source.view(len(source), -1, target.shape[2]))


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
