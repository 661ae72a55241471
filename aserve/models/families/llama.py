"""Llama, and the families that differ from it only in their attention's options."""

from collections.abc import Callable
from typing import Any

from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer


def llama(scope: Scope, config: Any) -> Decoder:
    bias = config.attention_bias
    return _decoder(scope, config, lambda _: None, config.mlp_bias, qkv_bias=bias, output_bias=bias)


def mistral(scope: Scope, config: Any) -> Decoder:
    alternates = getattr(config, "layer_types", None)
    return _decoder(scope, config, lambda index: layer_window(config, index) if alternates else config.sliding_window)


def qwen2(scope: Scope, config: Any) -> Decoder:
    return _decoder(scope, config, lambda index: layer_window(config, index), qkv_bias=True)


def qwen3(scope: Scope, config: Any) -> Decoder:
    bias, can_slide = config.attention_bias, config.model_type == "qwen3"  # Qwen3-VL's layers never do.
    return _decoder(
        scope,
        config,
        lambda index: layer_window(config, index) if can_slide else None,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
    )


def layer_window(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


def _decoder(
    scope: Scope, config: Any, window: Callable[[int], int | None], mlp_bias: bool = False, **options: Any
) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = Attention(scope / "self_attn", config, cos_sin_cache, window=window(index), **options)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=mlp_bias)
        return DecoderLayer(scope, config, self_attn, mlp)

    return Decoder(scope, config, make_layer)
