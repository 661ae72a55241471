import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.gemm.linear import fused_linear
from aserve.layers.norm import RMSNorm
from aserve.layers.quant.matrix import read_float
from aserve.layers.scope import Scope

logger = logging.getLogger(__name__)

_TABLE = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def read_token_rows(scope: Scope, name: str, tokens: int, width: int) -> Tensor:
    """This rank's share of a matrix with a row for each token."""
    cut, padded = scope.tp_group.padded_share(tokens)
    rows = read_float(scope, name, cut, width)
    return rows if padded == cut.size else F.pad(rows, (0, 0, 0, padded - cut.size))


class Vocabulary:
    """The way in and the way out of the model: the embedding table and the head, which may be one tensor."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        embed_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
    ) -> None:
        self.embed_scale = embed_scale
        self.logit_scale = logit_scale
        self.logit_softcap = logit_softcap
        self.tp_group, self.size = scope.tp_group, config.vocab_size
        shape = (config.vocab_size, config.hidden_size)
        if not config.tie_word_embeddings:
            self.table, self.head = read_token_rows(scope, _TABLE, *shape), read_token_rows(scope, _HEAD, *shape)
            return
        only_head = scope.has(_HEAD) and not scope.has(_TABLE)
        self.table = self.head = read_token_rows(scope, _HEAD if only_head else _TABLE, *shape)
        if scope.has(_HEAD) and not only_head:
            head = read_token_rows(scope, _HEAD, *shape)
            if not torch.equal(head, self.table):
                logger.warning("The config ties %s to the embedding, but the stored one differs and is used.", _HEAD)
                self.head = head

    def embed(self, tokens: Tensor) -> Tensor:
        embedded = self.tp_group.look_up(tokens, self.table)
        return embedded if self.embed_scale == 1.0 else embedded.mul_(self.embed_scale)

    def logits(self, hidden: Tensor, norm: RMSNorm | None) -> Tensor:
        """In float32: rounding logits to 16 bits would cost more accuracy than all the layers before."""
        scale = self.logit_scale / (self.logit_softcap or 1.0)
        norm_weight, eps = (None, 0.0) if norm is None else (norm.norm_weight, norm.eps)
        logits = fused_linear(hidden, self.head, norm_weight=norm_weight, eps=eps, scale=scale, dtype=torch.float32)
        if self.logit_softcap is not None:
            logits.tanh_().mul_(self.logit_softcap)
        return self.tp_group.join_columns(logits, self.size)
