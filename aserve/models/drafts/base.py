"""What a draft model must do.

All but a standalone model are heads: they take the target's hidden state at position i with the token at i + 1, and
predict the token at i + 2. Each returns a hidden state from which it computes logits and takes its own next step.
"""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from aserve.attention.base import Batch
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder


class DraftModel(ABC):
    is_head = True
    follows_quantization_flag = True
    aux_layers: tuple[int, ...] = ()  # Target layers whose inputs it reads, instead of the last layer's output.
    hidden_size: int

    @abstractmethod
    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None: ...

    def combine_hidden_states(self, target_hidden: Tensor) -> Tensor:
        """From the target's residual stream, or its `aux_layers` side by side, to [tokens, hidden_size]."""
        return target_hidden

    @abstractmethod
    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        """`hidden` may be overwritten."""

    @abstractmethod
    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary."""


class TiedHead(DraftModel):
    """A head that starts from the target's normalised hidden state, and uses the target's embedding and `lm_head`."""

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self.embed_tokens = target.embed_tokens
        self.lm_head = target.lm_head
        self.hidden_size = target.hidden_size
        self._target_norm = target.norm

    def combine_hidden_states(self, target_hidden: Tensor) -> Tensor:
        return self._target_norm(target_hidden)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, None)
