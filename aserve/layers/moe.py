"""A mixture of experts. Shared experts are cut to the routed ones' size and become experts that every token takes."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.moe.routing import Routing, route
from aserve.layers.mlp import GatedMLP, kernel_activation
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Fusion, Routed, select_experts, split_outputs
from aserve.layers.quant.loader import MatrixLoader
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Tensors

_STACKED = ("experts.gate_up_proj", "experts.down_proj")  # How transformers holds all experts, and may save them.


class FusedMoE:
    def __init__(
        self,
        scope: Scope,
        routing: Routing,
        *,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        activation: str,
        correction_bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """`names` are those of one expert's three projections."""
        _check(routing, num_experts)
        self.activation = kernel_activation(activation)
        self.tp_group = scope.tp_group
        self._hidden_size, self._num_experts, self._names = hidden_size, num_experts, names
        self._shard = shard = scope.tp_group.shard(intermediate_size, "channels of an expert")
        loader = scope.matrix_loader

        self.gate = scope.empty(num_experts, hidden_size)
        gate = loader.source("gate.weight", (num_experts, hidden_size), Shard.of(num_experts))
        scope.declare(lambda tensors: [loader.param(tensors, gate, FLOAT, (self.gate,))])
        self.correction_bias = None
        if correction_bias:
            self.correction_bias = scope.param("gate.e_score_correction_bias", num_experts, dtype=torch.float32)

        stored = self._weight_names("experts.0")
        if scope.has(stored[0]):
            stored = list(chain.from_iterable(self._weight_names(f"experts.{index}") for index in range(num_experts)))
        self.format = format = loader.common_format(_STACKED if scope.has(_STACKED[0]) else stored)
        format.check_shard(scope.prefix + stored[2], shard.columns)

        self.shared_mlp = None
        if routing.shared:
            can_split = routing.shared == 1 or format.can_split_inputs(shard.size)
            if not can_split or loader.common_format(self._weight_names("shared_experts")) != format:
                shared_size = routing.shared * intermediate_size
                self.shared_mlp = GatedMLP(scope / "shared_experts", hidden_size, shared_size, activation)
                routing = routing._replace(shared=0)
        self.routing = routing

        self.gate_up = format.allocate(scope.empty, [shard.size] * 2, hidden_size, num_experts + routing.shared)
        self.down = format.allocate(scope.empty, [hidden_size], shard.size, num_experts + routing.shared)
        scope.declare(lambda tensors: self._expert_params(loader, tensors))

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        assert norm is not None  # The router's kernel applies it.
        x, topk_ids, topk_weights = route(
            x, norm.weight, norm.eps, self.gate, self.correction_bias, batch.rows, self.routing
        )
        routed = Routed(topk_ids, topk_weights, self.routing.shared)
        fusion = Fusion(residual=self.tp_group.on_first_rank(residual), scale=scale)
        out = self.format.experts(self.gate_up, self.down, x, routed, self.activation, fusion)
        if self.shared_mlp is not None:
            out = self.shared_mlp.partial_sum(x, None, out, scale)
        return self.tp_group.all_reduce(out)

    def _weight_names(self, module: str) -> list[str]:
        return [f"{module}.{name}.weight" for name in self._names]

    def _expert_params(self, loader: MatrixLoader, tensors: Tensors) -> Iterator[Param]:
        num_experts, hidden_size, shard = self._num_experts, self._hidden_size, self._shard
        if loader.prefix + self._weight_names("experts.0")[0] in tensors:
            for index in range(num_experts):
                yield from self._one_expert(loader, tensors, f"experts.{index}", shard, index)
        else:
            gate_up = loader.source(_STACKED[0], (num_experts, 2 * shard.whole, hidden_size), shard + shard)
            down = loader.source(_STACKED[1], (num_experts, hidden_size, shard.whole), shard.columns)
            yield loader.param(tensors, gate_up, self.format, select_experts(self.gate_up, slice(num_experts)))
            yield loader.param(tensors, down, self.format, select_experts(self.down, slice(num_experts)))
        if num_shared := self.routing.shared:
            shared = self.tp_group.shard(num_shared * shard.whole, "channels of the shared experts")
            for index, part in enumerate(shared.chunk(num_shared), num_experts):
                yield from self._one_expert(loader, tensors, "shared_experts", part, index)

    def _one_expert(
        self, loader: MatrixLoader, tensors: Tensors, module: str, shard: Shard, index: int
    ) -> Iterator[Param]:
        """Loads the channels `shard` of a stored MLP as expert `index`."""
        *up_names, down_name = self._weight_names(module)
        halves = split_outputs(select_experts(self.gate_up, index), [shard.size] * 2)
        for name, half in zip(up_names, halves, strict=True):
            yield loader.param(tensors, loader.source(name, (shard.whole, self._hidden_size), shard), self.format, half)
        down = loader.source(down_name, (self._hidden_size, shard.whole), shard.columns)
        yield loader.param(tensors, down, self.format, select_experts(self.down, index))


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
