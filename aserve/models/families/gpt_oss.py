"""gpt-oss: attention sinks, short windows on every other layer, and clamped experts with biases."""

from typing import Any

from aserve.errors import StartError
from aserve.kernels.activation import SWIGLU_ALPHA, SWIGLU_LIMIT
from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.moe.experts import InterleavedExperts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.families.llama import layer_window


def gpt_oss(scope: Scope, config: Any) -> Decoder:
    for name, value in {"swiglu_limit": SWIGLU_LIMIT.value, "swiglu_alpha": SWIGLU_ALPHA.value}.items():
        if getattr(config, name, value) != value:
            raise StartError(f"The config's {name} is {getattr(config, name)}, but aserve runs only {value}.")
    cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
    routing, bias = Routing(config.num_experts_per_tok, normalize=True), config.attention_bias

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        window = layer_window(config, index)
        self_attn = Attention(
            scope / "self_attn", config, cos_sin_cache, qkv_bias=bias, output_bias=bias, window=window, sinks=True
        )
        experts = InterleavedExperts(
            scope / "mlp",
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_experts=config.num_local_experts,
        )
        router = Router(scope / "mlp", routing, experts, "router", logit_bias="router.bias")
        return DecoderLayer(scope, config, self_attn, FusedMoE(router, experts))

    return Decoder(scope, config, make_layer)
