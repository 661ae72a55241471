"""Gemma 2 and 3: a norm on both sides of each branch, and windows on most layers.

Gemma 2 caps its scores. Gemma 3 has head norms instead, and a RoPE of its own for each type of layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.layers.attention import Attention
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_cache, rope_caches_by_layer_type
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, TransformerLayer
from aserve.models.families.llama import layer_window

_NORM_OFFSET = 1.0  # These two store each norm weight less one.


class GemmaLayer(TransformerLayer):
    def __init__(self, scope: Scope, config: Any, self_attn: Attention, mlp_size: int, norm_offset: float) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(scope / f"{name}_layernorm", config.hidden_size, config.rms_norm_eps, norm_offset)

        self.self_attn = self_attn
        self.mlp = GatedMLP(scope / "mlp", config.hidden_size, mlp_size, config.hidden_activation)
        self.input_layernorm = norm("input")
        self.post_attention_layernorm = norm("post_attention")
        self.pre_feedforward_layernorm = norm("pre_feedforward")
        self.post_feedforward_layernorm = norm("post_feedforward")

    def attend(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.post_attention_layernorm(self.self_attn(hidden, batch, self.input_layernorm), residual=hidden)

    def feed_forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.post_feedforward_layernorm(self.mlp(hidden, batch, self.pre_feedforward_layernorm), residual=hidden)


def gemma2(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, config.head_dim)
    return _decoder(scope, config, lambda _: cos_sin_cache, softcap=config.attn_logit_softcapping)


def gemma3(scope: Scope, config: Any) -> Decoder:
    caches = rope_caches_by_layer_type(scope, config, lambda _: config.head_dim)
    return _decoder(
        scope, config, caches.__getitem__, qk_norm=True, qk_norm_offset=_NORM_OFFSET, bidirectional_images=True
    )


def embedding_scale(size: int, scope: Scope) -> float:
    """The square root, rounded as in training."""
    return torch.tensor(size**0.5, dtype=scope.dtype).item()


def _decoder(scope: Scope, config: Any, rope_for: Callable[[str], Tensor], **options: Any) -> Decoder:
    def make_layer(scope: Scope, index: int) -> GemmaLayer:
        self_attn = Attention(
            scope / "self_attn",
            config,
            rope_for(config.layer_types[index]),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=layer_window(config, index),
            **options,
        )
        return GemmaLayer(scope, config, self_attn, config.intermediate_size, _NORM_OFFSET)

    return Decoder(
        scope,
        config,
        make_layer,
        norm_offset=_NORM_OFFSET,
        embed_scale=embedding_scale(config.hidden_size, scope),
        logit_softcap=config.final_logit_softcapping,
    )
