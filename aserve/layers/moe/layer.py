"""A router and its experts, as one sublayer."""

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.moe.routing import SHARED_GATE_ROWS, RouterWeights, Routing, route
from aserve.layers.linear import Linear
from aserve.layers.mlp import SquaredReluMLP
from aserve.layers.moe.experts import Experts
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Fusion, Routed
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.scope import Scope


class Router:
    """Each optional part is given by its stored name."""

    def __init__(
        self,
        scope: Scope,
        routing: Routing,
        experts: Experts,
        name: str = "gate",
        *,
        correction_bias: str | None = None,
        logit_bias: str | None = None,
        expert_scales: str | None = None,
        shared_gate: str | None = None,
        hidden_size: int | None = None,
    ) -> None:
        num_experts, hidden_size = experts.num_routed, hidden_size or experts.hidden_size
        _check(routing, num_experts)
        self.routing = routing._replace(shared=experts.num_shared, shared_gate=shared_gate is not None)
        self.gate = gate = scope.empty(num_experts + SHARED_GATE_ROWS * self.routing.shared_gate, hidden_size)
        _declare_rows(scope, name, gate[:num_experts])
        if shared_gate:
            _declare_rows(scope, shared_gate, gate[num_experts : num_experts + 1])
            scope.on_finalize(gate[num_experts + 1 :].zero_)
        self.correction_bias, self.logit_bias, self.expert_scales = (
            scope.param(stored, num_experts, dtype=torch.float32) if stored else None
            for stored in (correction_bias, logit_bias, expert_scales)
        )


class FusedMoE:
    def __init__(self, router: Router, experts: Experts, router_norm_weight: Tensor | None = None) -> None:
        """With a `router_norm_weight`, the norm that the layer is called with serves only the experts."""
        self.router = router
        self.experts = experts
        self.router_norm_weight = router_norm_weight

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        assert norm is not None  # The router's kernel applies it.
        router, experts, tp_group = self.router, self.experts, self.experts.tp_group
        weights = RouterWeights(
            router.gate, norm.weight, router.correction_bias, router.logit_bias, router.expert_scales
        )
        if self.router_norm_weight is not None:
            weights = weights._replace(norm_weight=self.router_norm_weight, expert_norm_weight=norm.weight)
        x, topk_ids, topk_weights = route(x, weights, norm.eps, batch.rows, router.routing)
        fusion = Fusion(residual=tp_group.on_first_rank(residual), scale=scale)
        out = experts(x, Routed(topk_ids, topk_weights, experts.num_shared), fusion)
        if experts.shared_mlp is not None and router.routing.shared_gate:
            shared_weight = torch.sigmoid(x @ router.gate[experts.num_routed, :, None])
            out.addcmul_(experts.shared_mlp.partial_sum(x, None, None, scale), shared_weight)
        elif experts.shared_mlp is not None:
            out = experts.shared_mlp.partial_sum(x, None, out, scale)
        return tp_group.all_reduce(out)


class LatentMoE:
    """The routed experts work in a narrower space, between two projections. The router and the shared MLP do not."""

    def __init__(self, scope: Scope, router: Router, experts: Experts, shared_mlp: SquaredReluMLP, bias: bool) -> None:
        self.router, self.experts, self.shared_mlp = router, experts, shared_mlp
        hidden_size = router.gate.shape[1]
        self.fc1 = Linear(scope, hidden_size, {"fc1_latent_proj": experts.hidden_size}, bias)
        # Each rank projects its own partial sum, which spares an all-reduce.
        self.fc2 = Linear(scope, Shard.of(experts.hidden_size), {"fc2_latent_proj": hidden_size}, bias)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        assert norm is not None  # The router's kernel applies it.
        router, tp_group = self.router, self.experts.tp_group
        weights = RouterWeights(router.gate, norm.weight, router.correction_bias)
        x, topk_ids, topk_weights = route(x, weights, norm.eps, batch.rows, router.routing)
        latent = self.experts(self.fc1(x), Routed(topk_ids, topk_weights, num_shared=0), Fusion())
        out = self.fc2(latent, residual=tp_group.on_first_rank(residual), scale=scale)
        return tp_group.all_reduce(self.shared_mlp.partial_sum(x, None, out, scale))


def _declare_rows(scope: Scope, name: str, rows: Tensor) -> None:
    loader = scope.matrix_loader
    source = loader.source(f"{name}.weight", tuple(rows.shape), Shard.of(len(rows)))
    scope.declare(lambda tensors: [loader.param(tensors, source, FLOAT, (rows,))])


def _check(routing: Routing, experts: int) -> None:
    size, rest = divmod(experts, routing.groups)
    if rest or size < routing.group_leaders or routing.kept_groups > routing.groups:
        raise StartError(
            f"The config's {experts} experts do not form {routing.groups} groups (n_group) "
            f"of which {routing.kept_groups} can be kept (topk_group)."
        )
    if not routing.top_k or routing.top_k > routing.kept_groups * size:
        raise StartError(
            f"The config's num_experts_per_tok is {routing.top_k}, "
            f"but a token has {routing.kept_groups * size} experts to choose from."
        )
