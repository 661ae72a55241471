"""Phi-3 and Phi-3.5: a Llama whose projections are stored fused."""

from typing import Any

from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder


def phi3(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))

    def block(scope: Scope, index: int) -> Block:
        attention = Attention(scope / "self_attn", config, cos_sin_cache, fused=True, window=config.sliding_window)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
        return Block(scope, config, attention, mlp)

    return Decoder(scope, config, block)
