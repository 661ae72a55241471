"""DeepSeek's multi-token prediction (MTP) layer: after the last layer of the checkpoint, or alone in an export."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.drafts.base import TiedHead
from aserve.models.families.deepseek import deepseek_layer, deepseek_rope


class NextN(TiedHead):
    @staticmethod
    def suits(config: Any) -> bool:
        return config.model_type in ("deepseek_v2", "deepseek_v3")

    @staticmethod
    def is_among(names: Collection[str]) -> bool:
        return any(name.endswith(".eh_proj.weight") for name in names)

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        hidden_size, eps = self.hidden_size, config.rms_norm_eps
        layers = scope / "model.layers"
        layer = layers / (0 if layers.has("0.eh_proj.weight") else target_config.num_hidden_layers)
        self.eh_proj = Linear(layer, 2 * hidden_size, {"eh_proj": hidden_size})
        self.enorm = RMSNorm(layer / "enorm", hidden_size, eps)
        self.hnorm = RMSNorm(layer / "hnorm", hidden_size, eps)
        self.norm = RMSNorm(layer / "shared_head.norm", hidden_size, eps)
        self.layer = deepseek_layer(layer, config, deepseek_rope(scope, config), dense=False)

    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        joined = torch.cat([self.enorm(self.embed_tokens(batch.tokens)), self.hnorm(hidden)], dim=1)
        return self.norm(self.layer(self.eh_proj(joined), batch))
