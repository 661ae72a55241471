"""Phi-3 and Phi-3.5: a Llama whose projections are stored fused."""

from typing import Any

from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer


def phi3(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config), allow_partial=True)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = Attention(scope / "self_attn", config, cos_sin_cache, fused=True, window=config.sliding_window)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
        return DecoderLayer(scope, config, self_attn, mlp)

    return Decoder(scope, config, make_layer)
