"""The two matrices that have a row for each token. Ranks shard both by token."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.gemm.linear import fused_linear
from aserve.layers.norm import RMSNorm
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Tensors

EMBED_TOKENS = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def stores_untied_head(tensors: Tensors, head: str = LM_HEAD, embedding: str = EMBED_TOKENS) -> bool:
    """Fine-tuners sometimes train the head apart and leave `tie_word_embeddings` set."""
    if head not in tensors or embedding not in tensors:
        return False
    return not torch.equal(tensors[head].to(tensors[embedding]), tensors[embedding])


def check_tied(tensors: Tensors, head: str = LM_HEAD, embedding: str = EMBED_TOKENS) -> None:
    if stores_untied_head(tensors, head, embedding):
        raise StartError(f"The checkpoint's {head} differs from its embedding, but this model ties the two.")


class VocabParallelEmbedding:
    def __init__(
        self,
        scope: Scope,
        vocab_size: int,
        hidden_size: int,
        *,
        name: str = EMBED_TOKENS,
        scale: float = 1.0,
        tied: bool = False,
    ) -> None:
        """A `tied` one is also the head, and loads from either name."""
        self.weight = _declare_rows(scope, name, vocab_size, hidden_size, tied)
        self.scale = scale
        self.tp_group = scope.tp_group

    def unscaled(self) -> Self:
        """The same weight without the model's scale."""
        other = copy.copy(self)
        other.scale = 1.0
        return other

    def __call__(self, tokens: Tensor) -> Tensor:
        if self.tp_group.size == 1:
            embedded = F.embedding(tokens, self.weight)
        else:  # Another rank's token gives zeros here.
            local = tokens - self.tp_group.rank * len(self.weight)
            nearest = local.clamp(0, len(self.weight) - 1)
            embedded = F.embedding(nearest, self.weight).masked_fill_((local != nearest)[:, None], 0)
        embedded = self.tp_group.all_reduce(embedded)
        return embedded if self.scale == 1.0 else embedded.mul_(self.scale)


class ParallelLMHead:
    def __init__(
        self,
        scope: Scope,
        vocab_size: int,
        hidden_size: int,
        *,
        tied_to: VocabParallelEmbedding | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self.weight = tied_to.weight if tied_to else _declare_rows(scope, LM_HEAD, vocab_size, hidden_size, tied=False)
        self.vocab_size = vocab_size
        self.scale = scale
        self.softcap = softcap
        self.tp_group = scope.tp_group

    def __call__(self, hidden: Tensor, norm: RMSNorm | None) -> Tensor:
        """In float32: rounding logits to 16 bits would cost more accuracy than all the layers before."""
        scale = self.scale / (self.softcap or 1.0)
        norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        logits = fused_linear(hidden, self.weight, norm_weight=norm_weight, eps=eps, scale=scale, dtype=torch.float32)
        if self.softcap is not None:
            logits.tanh_().mul_(self.softcap)
        return self.tp_group.all_gather_logits(logits, self.vocab_size)


def _declare_rows(scope: Scope, name: str, vocab_size: int, hidden_size: int, tied: bool) -> Tensor:
    loader = scope.matrix_loader
    shard, padded = scope.tp_group.shard_vocab(vocab_size)
    weight = scope.empty(padded, hidden_size)

    def params(tensors: Tensors) -> list[Param]:
        if tied:
            check_tied(tensors)
        names = [stored for stored in (name, LM_HEAD) if stored in tensors] if tied else []
        first, *duplicates = (loader.source(stored, (vocab_size, hidden_size), shard) for stored in names or [name])
        param = loader.param(tensors, first, FLOAT, (weight[: shard.size],))
        return [param, *(Param((source,), lambda stored: None) for source in duplicates)]

    scope.declare(params)
    scope.on_finalize(lambda: weight[shard.size :].zero_())
    return weight
