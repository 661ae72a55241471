"""Qwen3-MoE: a Qwen3 with experts in most layers or all."""

from typing import Any

from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe import FusedMoE
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder


def qwen3_moe(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
    hidden, bias, activation = config.hidden_size, config.attention_bias, config.hidden_act
    options = {"qkv_bias": bias, "output_bias": bias, "head_norms": True, "window": config.sliding_window}
    routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)

    def block(scope: Scope, index: int) -> Block:
        attention = Attention(scope / "self_attn", config, cos_sin_cache, **options)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            mlp = GatedMLP(scope / "mlp", hidden, config.intermediate_size, activation)
            return Block(scope, config, attention, mlp)
        shape = (hidden, config.moe_intermediate_size, config.num_experts)
        return Block(scope, config, attention, FusedMoE(scope / "mlp", *shape, activation, routing))

    return Decoder(scope, config, block)
