"""MiniCPM3: latent attention, with constant scales on the embedding, the branches and the logits."""

from typing import Any

from aserve.layers.mla import LatentHeads, MLAAttention
from aserve.layers.mlp import GatedMLP
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder


def minicpm3(scope: Scope, config: Any) -> Decoder:
    heads = LatentHeads(scope, config, interleaved=False)
    hidden = config.hidden_size

    def block(scope: Scope, index: int) -> Block:
        attention = MLAAttention(scope / "self_attn", config, heads)
        mlp = GatedMLP(scope / "mlp", hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        return Block(scope, config, attention, mlp, branch_scale=config.scale_depth / config.num_hidden_layers**0.5)

    return Decoder(scope, config, block, embed_scale=config.scale_emb, logit_scale=config.dim_model_base / hidden)
