"""DeepSeek V2, V3 and R1: latent attention, a few dense layers, then routed and shared experts."""

from typing import Any

from aserve.errors import StartError
from aserve.kernels.moe.routing import Routing
from aserve.layers.mla import LatentHeads, MLAAttention
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe import FusedMoE
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder

_GROUP_LEADERS = {"greedy": 1, "group_limited_greedy": 1, "noaux_tc": 2}


def deepseek(scope: Scope, config: Any) -> Decoder:
    heads, dense_layers = deepseek_heads(scope, config), config.first_k_dense_replace or 0
    return Decoder(scope, config, lambda layer, index: deepseek_block(layer, config, heads, index < dense_layers))


def deepseek_heads(scope: Scope, config: Any) -> LatentHeads:
    return LatentHeads(scope, config, interleaved=getattr(config, "rope_interleave", True))


def deepseek_block(scope: Scope, config: Any, heads: LatentHeads, dense: bool) -> Block:
    attention = MLAAttention(scope / "self_attn", config, heads)
    if not dense:
        return Block(scope, config, attention, _experts(scope / "mlp", config))
    bias = config.model_type == "deepseek_v2" and getattr(config, "mlp_bias", False)
    mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)
    return Block(scope, config, attention, mlp)


def _experts(scope: Scope, config: Any) -> FusedMoE:
    is_v2 = config.model_type == "deepseek_v2"
    method = getattr(config, "topk_method", "noaux_tc") or "greedy"
    scoring = getattr(config, "scoring_func", "softmax" if is_v2 else "sigmoid")
    if method not in _GROUP_LEADERS or scoring not in ("softmax", "sigmoid"):
        raise StartError(f"Routing with the topk_method {method!r} and the scoring_func {scoring!r} is not supported.")
    groups = 1 if method == "greedy" else config.n_group or 1
    routing = Routing(
        config.num_experts_per_tok,
        normalize=bool(config.norm_topk_prob),
        scale=1.0 if is_v2 and config.norm_topk_prob else float(config.routed_scaling_factor),  # V2 does only one.
        shared=config.n_shared_experts,
        sigmoid=scoring == "sigmoid",
        groups=groups,
        kept_groups=1 if groups == 1 else config.topk_group or groups,
        group_leaders=_GROUP_LEADERS[method],
    )
    shape = (config.hidden_size, config.moe_intermediate_size, config.n_routed_experts)
    return FusedMoE(scope, *shape, config.hidden_act, routing, biased=method == "noaux_tc")
