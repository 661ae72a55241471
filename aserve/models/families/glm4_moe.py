"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek V3's MLPs and experts."""

from typing import Any

from torch import Tensor

from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.families.deepseek import deepseek_mlp


def glm4_moe(scope: Scope, config: Any) -> Decoder:
    rope, dense_layers = glm4_rope(scope, config), config.first_k_dense_replace
    return Decoder(scope, config, lambda layer, index: glm4_layer(layer, config, rope, index < dense_layers))


def glm4_rope(scope: Scope, config: Any) -> Tensor:
    return rope_cache(scope, config, get_head_dim(config), allow_partial=True)


def glm4_layer(scope: Scope, config: Any, cos_sin_cache: Tensor, dense: bool) -> DecoderLayer:
    self_attn = Attention(
        scope / "self_attn", config, cos_sin_cache, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
    )
    return DecoderLayer(scope, config, self_attn, deepseek_mlp(scope / "mlp", config, dense))
