"""DeepSeek-V3.2 and GLM-5: DeepSeek V3's layers with sparse attention."""

from typing import Any

from aserve.errors import StartError
from aserve.layers.mla import MLARope
from aserve.layers.scope import Scope
from aserve.layers.sparse_mla import SparseMLAAttention
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.families.deepseek import deepseek_mlp, deepseek_rope, dense_layers


def deepseek_v32(scope: Scope, config: Any) -> Decoder:
    rope, is_dense, count = deepseek_rope(scope, config), dense_layers(config), config.num_hidden_layers
    kinds = (getattr(config, "indexer_types", None) or ["full"] * count)[:count]
    if len(kinds) < count or kinds[0] != "full" or not set(kinds) <= {"full", "shared"}:
        raise StartError(
            "The config's indexer_types must be 'full' for the first layer, and that or 'shared' for each."
        )

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        is_shared = kinds[index + 1 : index + 2] == ["shared"]
        return sparse_layer(scope, config, rope, is_dense[index], kinds[index] == "full", is_shared)

    return Decoder(scope, config, make_layer)


def sparse_layer(
    scope: Scope, config: Any, rope: MLARope, dense: bool, has_indexer: bool = True, shares_selection: bool = False
) -> DecoderLayer:
    self_attn = SparseMLAAttention(
        scope / "self_attn",
        config,
        rope,
        indexer_interleaved=getattr(config, "indexer_rope_interleave", config.model_type == "glm_moe_dsa"),
        has_indexer=has_indexer,
        shares_selection=shares_selection,
    )
    return DecoderLayer(scope, config, self_attn, deepseek_mlp(scope / "mlp", config, dense))
