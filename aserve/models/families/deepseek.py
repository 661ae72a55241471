"""DeepSeek, Kimi K2 and GLM-4.7-Flash: latent attention, a few dense layers, then routed and shared experts."""

from typing import Any

from aserve.errors import StartError
from aserve.kernels.moe.routing import Routing
from aserve.layers.mla import MLAAttention, MLARope
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer, Sublayer

_GROUP_LEADERS = {"greedy": 1, "group_limited_greedy": 1, "noaux_tc": 2}


def deepseek(scope: Scope, config: Any) -> Decoder:
    rope, num_dense = deepseek_rope(scope, config), config.first_k_dense_replace or 0
    return Decoder(scope, config, lambda layer, index: deepseek_layer(layer, config, rope, index < num_dense))


def glm4_moe_lite(scope: Scope, config: Any) -> Decoder:
    rope, is_dense = deepseek_rope(scope, config), dense_layers(config)
    return Decoder(scope, config, lambda layer, index: deepseek_layer(layer, config, rope, is_dense[index]))


def dense_layers(config: Any) -> list[bool]:
    if len(kinds := config.mlp_layer_types) < config.num_hidden_layers:
        raise StartError(f"The config has {len(kinds)} mlp_layer_types for {config.num_hidden_layers} layers.")
    return [kind != "sparse" for kind in kinds]


def deepseek_rope(scope: Scope, config: Any) -> MLARope:
    return MLARope(scope, config, interleaved=getattr(config, "rope_interleave", True))


def deepseek_layer(scope: Scope, config: Any, rope: MLARope, dense: bool) -> DecoderLayer:
    self_attn = MLAAttention(scope / "self_attn", config, rope)
    return DecoderLayer(scope, config, self_attn, deepseek_mlp(scope / "mlp", config, dense))


def deepseek_mlp(scope: Scope, config: Any, dense: bool) -> Sublayer:
    if not dense:
        return _experts(scope, config)
    bias = config.model_type == "deepseek_v2" and getattr(config, "mlp_bias", False)
    return GatedMLP(scope, config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)


def _experts(scope: Scope, config: Any) -> FusedMoE:
    is_v2 = config.model_type == "deepseek_v2"
    method = getattr(config, "topk_method", "noaux_tc") or "greedy"
    scoring = getattr(config, "scoring_func", "softmax" if is_v2 else "sigmoid")
    if method not in _GROUP_LEADERS or scoring not in ("softmax", "sigmoid"):
        raise StartError(f"Routing with the topk_method {method!r} and the scoring_func {scoring!r} is not supported.")
    groups = 1 if method == "greedy" else config.n_group or 1
    # V2 either normalises the chosen experts' weights or scales them, whereas V3 does both.
    routing = Routing(
        config.num_experts_per_tok,
        normalize=bool(config.norm_topk_prob),
        scale=1.0 if is_v2 and config.norm_topk_prob else float(config.routed_scaling_factor),
        sigmoid=scoring == "sigmoid",
        groups=groups,
        kept_groups=1 if groups == 1 else config.topk_group or groups,
        group_leaders=_GROUP_LEADERS[method],
    )
    experts = Experts(
        scope,
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        activation=config.hidden_act,
        shared_size=(config.n_shared_experts or 0) * config.moe_intermediate_size,
    )
    correction_bias = "gate.e_score_correction_bias" if method == "noaux_tc" else None
    return FusedMoE(Router(scope, routing, experts, correction_bias=correction_bias), experts)
