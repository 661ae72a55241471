"""Mixtral: a Mistral with experts in every layer."""

from typing import Any

from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer


def mixtral(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
    routing = Routing(config.num_experts_per_tok, normalize=True)
    name = mixtral_moe_name(scope)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = Attention(scope / "self_attn", config, cos_sin_cache, window=config.sliding_window)
        experts = Experts(
            scope / name,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_experts=config.num_local_experts,
            activation=config.hidden_act,
            names=("w1", "w3", "w2"),
        )
        return DecoderLayer(scope, config, self_attn, FusedMoE(Router(scope / name, routing, experts), experts))

    return Decoder(scope, config, make_layer)


def mixtral_moe_name(scope: Scope) -> str:
    # transformers saves the experts under the first name, and the published checkpoints have the second.
    name, other = "mlp", "block_sparse_moe"
    if not scope.has("model.layers.0.mlp.gate.weight"):
        name, other = other, name
    scope.weights.renames[f".{other}."] = f".{name}."
    return name
