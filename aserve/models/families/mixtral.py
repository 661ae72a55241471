"""Mixtral: a Mistral with experts in every layer."""

from typing import Any

from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.moe import FusedMoE
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder


def mixtral(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
    routing = Routing(config.num_experts_per_tok, normalize=True)
    shape = (config.hidden_size, config.intermediate_size, config.num_local_experts)

    def block(scope: Scope, index: int) -> Block:
        attention = Attention(scope / "self_attn", config, cos_sin_cache, window=config.sliding_window)
        # As transformers saves it, or as published.
        name = "mlp" if scope.has("mlp.gate.weight") else "block_sparse_moe"
        experts = FusedMoE(scope / name, *shape, config.hidden_act, routing, names=("w1", "w3", "w2"))
        return Block(scope, config, attention, experts)

    return Decoder(scope, config, block)
