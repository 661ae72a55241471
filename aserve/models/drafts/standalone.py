"""A whole smaller model as the draft."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Batch
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.drafts.base import DraftModel
from aserve.models.registry import find_family


class Standalone(DraftModel):
    is_head = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self._model = find_family(config)(scope, config)
        self._vocab_size = config.vocab_size
        self._missing_tokens = target_config.vocab_size - config.vocab_size  # A family's sizes pad it unequally.
        self.hidden_size = self._model.hidden_size

    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        if self._missing_tokens > 0:
            batch.tokens.clamp_(max=self._vocab_size - 1)
        return self._model(batch)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.compute_logits(hidden)
        return F.pad(logits, (0, self._missing_tokens), value=-torch.inf) if self._missing_tokens else logits
