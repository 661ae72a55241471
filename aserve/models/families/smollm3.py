"""SmolLM3: a Llama in which every fourth layer has no positions."""

from typing import Any

from aserve.errors import StartError
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.nope import nope_cache
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.families.llama import layer_window


def smollm3(scope: Scope, config: Any) -> Decoder:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise StartError(
            f"The config has {len(config.no_rope_layers)} no_rope_layers for {config.num_hidden_layers} layers."
        )
    head_dim, bias = get_head_dim(config), config.attention_bias
    rope, nope = rope_cache(scope, config, head_dim), nope_cache(scope, head_dim, head_dim)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        cos_sin_cache = rope if config.no_rope_layers[index] else nope  # Despite the name, a 1 means RoPE.
        window = layer_window(config, index)
        self_attn = Attention(
            scope / "self_attn", config, cos_sin_cache, qkv_bias=bias, output_bias=bias, window=window
        )
        mlp = GatedMLP(
            scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
        )
        return DecoderLayer(scope, config, self_attn, mlp)

    return Decoder(scope, config, make_layer)
