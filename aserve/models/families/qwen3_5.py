"""Qwen3.5 and Qwen3-Next: three layers of Gated DeltaNet to each of gated attention, with MLPs or with experts."""

from typing import Any

from torch import Tensor

from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention
from aserve.layers.gated_delta import GatedDeltaNet
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer, Sublayer

NORM_OFFSET = 1.0  # Every norm but Gated DeltaNet's stores its weight less one.


def qwen3_5(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = qwen3_5_rope(scope, config)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        return qwen3_5_layer(scope, config, cos_sin_cache, index, config.layer_types[index] == "linear_attention")

    return Decoder(scope, config, make_layer, norm_offset=NORM_OFFSET)


def qwen3_5_rope(scope: Scope, config: Any) -> Tensor:
    """For text, M-RoPE's three positions are equal, and so it is plain RoPE."""
    return rope_cache(scope, config, config.head_dim, allow_partial=True)


def qwen3_5_layer(scope: Scope, config: Any, cos_sin_cache: Tensor, index: int, linear: bool) -> DecoderLayer:
    mixer: Sublayer
    if linear:
        mixer = GatedDeltaNet(scope / "linear_attn", config, interleaved=config.model_type == "qwen3_next")
    else:
        mixer = Attention(
            scope / "self_attn",
            config,
            cos_sin_cache,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            qk_norm_offset=NORM_OFFSET,
            output_gate=True,
        )
    return DecoderLayer(scope, config, mixer, _mlp(scope / "mlp", config, index), norm_offset=NORM_OFFSET)


def _mlp(scope: Scope, config: Any, index: int) -> Sublayer:
    is_dense = config.model_type == "qwen3_5_text"
    if config.model_type == "qwen3_next":
        is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step > 0
    if is_dense:
        return GatedMLP(scope, config.hidden_size, config.intermediate_size, config.hidden_act)
    experts = Experts(
        scope,
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        activation=config.hidden_act,
        shared_size=config.shared_expert_intermediate_size,
        shared_name="shared_expert",
    )
    routing = Routing(config.num_experts_per_tok, normalize=config.model_type != "qwen3_next" or config.norm_topk_prob)
    return FusedMoE(Router(scope, routing, experts, shared_gate="shared_expert_gate"), experts)
