"""Phi-3 and Phi-3.5: a Llama whose projections are stored fused."""

from typing import Any

from aserve.layers.attention import Attention, head_width
from aserve.layers.mlp import GatedMLP
from aserve.layers.rope import rotary_angles
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder


def phi3(scope: Scope, config: Any) -> Decoder:
    angles = rotary_angles(scope, config, head_width(config))

    def block(scope: Scope, index: int) -> Block:
        attention = Attention(scope / "self_attn", config, angles, fused=True, window=config.sliding_window)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
        return Block(scope, config, attention, mlp)

    return Decoder(scope, config, block)
