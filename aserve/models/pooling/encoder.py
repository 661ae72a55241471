"""The stack that every encoder family is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from aserve.layers.encoder import Function, PackedBatch
from aserve.layers.scope import Scope


@dataclass(frozen=True)
class Encoder:
    embed: Callable[[PackedBatch], Tensor]
    layers: Sequence[Callable[[Tensor, PackedBatch], Tensor]]
    norm: Function = lambda hidden: hidden

    def __call__(self, batch: PackedBatch) -> Tensor:
        """The last hidden states, [tokens, hidden_size]."""
        hidden = self.embed(batch)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return self.norm(hidden)


class EncoderFamily(NamedTuple):
    build: Callable[[Scope, Any], Encoder]
    classifier: Callable[[Scope, Any], list[Function]]  # The stages of its `...ForSequenceClassification`.
    prefix: str  # Of the encoder's tensors, in a checkpoint that has a head.
    first_position: Callable[[Any], int] = lambda config: 0
