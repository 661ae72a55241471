"""Granite: a Llama with four multipliers. Granite 4 may add Mamba-2 layers, and experts beside the MLP."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from aserve.kernels.mamba.state import MambaShape
from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mamba import Mamba2
from aserve.layers.mlp import GatedMLP
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.nope import nope_cache
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer, Sublayer

# From the published names of the experts' tensors to those that transformers gives them.
_RENAMES = {
    "moe.input_linear.weight": "moe.experts.gate_up_proj",
    "moe.output_linear.weight": "moe.experts.down_proj",
    "moe.router.layer.": "moe.router.",
}


def granite(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        mlp = GatedMLP(
            scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
        )
        return DecoderLayer(scope, config, _attention(scope, config, cos_sin_cache), mlp, config.residual_multiplier)

    return _decoder(scope, config, make_layer)


def granite4(scope: Scope, config: Any) -> Decoder:
    head_dim, has_rope = get_head_dim(config), config.position_embedding_type == "rope"
    cos_sin_cache = rope_cache(scope, config, head_dim) if has_rope else nope_cache(scope, head_dim)
    scope.weights.renames.update(_RENAMES)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        is_mamba = config.layer_types[index] == "linear_attention"
        mixer: Sublayer = _mamba(scope, config) if is_mamba else _attention(scope, config, cos_sin_cache)
        return DecoderLayer(scope, config, mixer, _mlp(scope, config), config.residual_multiplier)

    return _decoder(scope, config, make_layer)


def _decoder(scope: Scope, config: Any, make_layer: Callable[[Scope, int], DecoderLayer]) -> Decoder:
    return Decoder(
        scope, config, make_layer, embed_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )


def _attention(scope: Scope, config: Any, cos_sin_cache: Tensor) -> Attention:
    bias, scale = config.attention_bias, float(config.attention_multiplier)
    return Attention(scope / "self_attn", config, cos_sin_cache, qkv_bias=bias, output_bias=bias, scale=scale)


def _mamba(scope: Scope, config: Any) -> Mamba2:
    shape = MambaShape(
        config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head, config.mamba_d_state, config.mamba_d_conv
    )
    biases = {"bias": config.mamba_proj_bias, "conv_bias": config.mamba_conv_bias}
    return Mamba2(scope / "mamba", config, shape, activation=config.hidden_act, **biases)


def _mlp(scope: Scope, config: Any) -> Sublayer:
    hidden_size, activation, names = config.hidden_size, config.hidden_act, ("input_linear", "output_linear")
    mlp = GatedMLP(
        scope / "shared_mlp", hidden_size, config.shared_intermediate_size, activation, fused=True, names=names
    )
    if not config.num_local_experts:
        return mlp
    moe = scope / "block_sparse_moe"
    experts = Experts(
        moe,
        hidden_size=hidden_size,
        intermediate_size=config.intermediate_size,
        num_experts=config.num_local_experts,
        activation=activation,
    )
    experts.shared_mlp = mlp
    return FusedMoE(Router(moe, Routing(config.num_experts_per_tok, normalize=True), experts, "router"), experts)
