"""Gemma-2: a norm on both sides of each branch, alternating windows, and soft caps on scores and logits."""

from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.layers.attention import Attention
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.families.llama import layer_window

_NORM_OFFSET = 1.0  # Gemma stores each norm weight less one.


class Gemma2Layer:
    def __init__(self, scope: Scope, config: Any, cos_sin_cache: Tensor, window: int | None) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(scope / f"{name}_layernorm", config.hidden_size, config.rms_norm_eps, _NORM_OFFSET)

        self.self_attn = Attention(
            scope / "self_attn",
            config,
            cos_sin_cache,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=window,
            softcap=config.attn_logit_softcapping,
        )
        self.mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_activation)
        self.input_layernorm = norm("input")
        self.post_attention_layernorm = norm("post_attention")
        self.pre_feedforward_layernorm = norm("pre_feedforward")
        self.post_feedforward_layernorm = norm("post_feedforward")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.post_attention_layernorm(self.self_attn(hidden, batch, self.input_layernorm), residual=hidden)
        return self.post_feedforward_layernorm(self.mlp(hidden, batch, self.pre_feedforward_layernorm), residual=hidden)


def gemma2(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, config.head_dim)
    return Decoder(
        scope,
        config,
        lambda scope, index: Gemma2Layer(scope, config, cos_sin_cache, layer_window(config, index)),
        norm_offset=_NORM_OFFSET,
        embed_scale=torch.tensor(config.hidden_size**0.5, dtype=scope.dtype).item(),  # Rounded, as in training.
        logit_softcap=config.final_logit_softcapping,
    )
