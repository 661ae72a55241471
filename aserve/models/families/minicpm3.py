"""MiniCPM3: latent attention, with constant scales on the embedding, the branches and the logits."""

from typing import Any

from aserve.layers.mla import MLAAttention, MLARope
from aserve.layers.mlp import GatedMLP
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer


def minicpm3(scope: Scope, config: Any) -> Decoder:
    rope = MLARope(scope, config, interleaved=False)
    hidden_size = config.hidden_size

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = MLAAttention(scope / "self_attn", config, rope)
        mlp = GatedMLP(scope / "mlp", hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        return DecoderLayer(
            scope, config, self_attn, mlp, residual_scale=config.scale_depth / config.num_hidden_layers**0.5
        )

    return Decoder(
        scope, config, make_layer, embed_scale=config.scale_emb, logit_scale=config.dim_model_base / hidden_size
    )
