"""Qwen3-MoE: a Qwen3 with experts in most layers or all."""

from typing import Any

from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer


def qwen3_moe(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
    hidden_size, bias, activation = config.hidden_size, config.attention_bias, config.hidden_act
    is_vl = config.model_type == "qwen3_vl_moe_text"  # It has no window, and always normalises.
    window = None if is_vl else config.sliding_window
    options = {"qkv_bias": bias, "output_bias": bias, "qk_norm": True, "window": window}
    routing = Routing(config.num_experts_per_tok, is_vl or config.norm_topk_prob)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = Attention(scope / "self_attn", config, cos_sin_cache, **options)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            mlp = GatedMLP(scope / "mlp", hidden_size, config.intermediate_size, activation)
            return DecoderLayer(scope, config, self_attn, mlp)
        experts = Experts(
            scope / "mlp",
            hidden_size=hidden_size,
            intermediate_size=config.moe_intermediate_size,
            num_experts=config.num_experts,
            activation=activation,
        )
        return DecoderLayer(scope, config, self_attn, FusedMoE(Router(scope / "mlp", routing, experts), experts))

    return Decoder(scope, config, make_layer)
