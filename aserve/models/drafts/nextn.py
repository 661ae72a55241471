"""Multi-token prediction (MTP) layers, which are trained with their model and stored in its checkpoint."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.layers.attention import get_head_dim
from aserve.layers.linear import Linear
from aserve.layers.nope import nope_cache
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer, Layer
from aserve.models.drafts.base import TiedHead
from aserve.models.families.deepseek import deepseek_layer, deepseek_rope
from aserve.models.families.deepseek_v32 import sparse_layer
from aserve.models.families.glm4_moe import glm4_layer, glm4_rope
from aserve.models.families.nemotron_h import NemotronLayer
from aserve.models.families.qwen3_5 import NORM_OFFSET, qwen3_5_layer, qwen3_5_rope


class NextN(TiedHead):
    model_types: ClassVar[tuple[str, ...]]
    mark: ClassVar[str]  # The end of a name that only such a layer has: a norm's, since matrices may be packed.
    enorm: RMSNorm
    hnorm: RMSNorm
    eh_proj: Linear
    layer: Layer
    norm: RMSNorm

    @classmethod
    def is_among(cls, names: Collection[str]) -> bool:
        return any(name.endswith(cls.mark) for name in names)

    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        joined = torch.cat([self.enorm(self.embed_tokens(batch.tokens)), self.hnorm(hidden)], dim=1)
        return self.norm(self.layer(self.eh_proj(joined), batch))


class DeepseekNextN(NextN):
    """It follows the last layer of the checkpoint, or is alone in an export."""

    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
    mark = ".enorm.weight"

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        hidden_size, eps = self.hidden_size, config.rms_norm_eps
        layers = scope / "model.layers"
        layer = layers / (0 if layers.has("0.enorm.weight") else target_config.num_hidden_layers)
        self.eh_proj = Linear(layer, 2 * hidden_size, {"eh_proj": hidden_size})
        self.enorm = RMSNorm(layer / "enorm", hidden_size, eps)
        self.hnorm = RMSNorm(layer / "hnorm", hidden_size, eps)
        self.norm = RMSNorm(layer / "shared_head.norm", hidden_size, eps)
        self.layer = self._make_layer(layer, config)

    def _make_layer(self, scope: Scope, config: Any) -> DecoderLayer:
        return deepseek_layer(scope, config, deepseek_rope(scope, config), dense=False)


class GlmNextN(DeepseekNextN):
    model_types = ("glm4_moe",)

    def _make_layer(self, scope: Scope, config: Any) -> DecoderLayer:
        return glm4_layer(scope, config, glm4_rope(scope, config), dense=False)


class SparseNextN(DeepseekNextN):
    """It has an indexer of its own."""

    model_types = ("deepseek_v32", "glm_moe_dsa")

    def _make_layer(self, scope: Scope, config: Any) -> DecoderLayer:
        return sparse_layer(scope, config, deepseek_rope(scope, config), dense=False)


class NemotronNextN(NextN):
    """It is several of the model's layers, of which the first holds the input's tensors and the last the norm."""

    model_types = ("nemotron_h",)
    mark = "mtp.layers.0.enorm.weight"

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        layer_types, mtp = config.mtp_layers_block_type, scope / "mtp.layers"
        if "full_attention" not in layer_types or not set(layer_types) <= {"full_attention", "mlp", "moe"}:
            raise StartError(f"Its mtp_layers_block_type is {layer_types}, but it must have attention and no Mamba.")
        self.eh_proj = Linear(mtp / 0, 2 * self.hidden_size, {"eh_proj": self.hidden_size})
        self.enorm, self.hnorm, self.norm = (
            RMSNorm(mtp / name, self.hidden_size, config.rms_norm_eps)
            for name in ("0.enorm", "0.hnorm", f"{len(layer_types) - 1}.final_layernorm")
        )
        nope = nope_cache(scope, get_head_dim(config))
        self.layer = partial(
            _run_in_turn, [NemotronLayer(mtp / index, config, nope, kind) for index, kind in enumerate(layer_types)]
        )


def _run_in_turn(layers: Sequence[Layer], hidden: Tensor, batch: Batch) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, batch)
    return hidden


class QwenNextN(NextN):
    """Its layer has full attention, and so no recurrent state."""

    model_types = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
    mark = "mtp.pre_fc_norm_embedding.weight"

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        mtp = scope / "mtp"
        self.eh_proj = Linear(mtp, 2 * self.hidden_size, {"fc": self.hidden_size})
        self.enorm, self.hnorm, self.norm = (
            RMSNorm(mtp / name, self.hidden_size, config.rms_norm_eps, NORM_OFFSET)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.layer = qwen3_5_layer(mtp / "layers.0", config, qwen3_5_rope(scope, config), index=0, linear=False)


def find_nextn(config: Any) -> type[NextN] | None:
    heads = (DeepseekNextN, GlmNextN, NemotronNextN, QwenNextN, SparseNextN)
    return next((head for head in heads if config.model_type in head.model_types), None)
