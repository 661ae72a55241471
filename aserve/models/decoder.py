"""The block and the stack that every family is made of."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch
from aserve.layers.embedding import Vocabulary
from aserve.layers.moe import FusedMoE
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope

Layer = Callable[[Tensor, Batch], Tensor]


class Mixer(Protocol):
    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor: ...


class FeedForward(Protocol):
    def __call__(
        self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor: ...


class Block:
    """Two pre-norm residual branches."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        attention: Mixer,
        mlp: FeedForward | FusedMoE,
        branch_scale: float = 1.0,
    ) -> None:
        self.attention = attention
        self.mlp = mlp
        self.branch_scale = branch_scale
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.hidden_size, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.attention(hidden, batch, self.attention_norm, hidden, self.branch_scale)
        if isinstance(self.mlp, FusedMoE):
            return self.mlp(hidden, batch, self.mlp_norm, hidden, self.branch_scale)
        return self.mlp(hidden, self.mlp_norm, hidden, self.branch_scale)


class Decoder:
    def __init__(
        self,
        scope: Scope,
        config: Any,
        block: Callable[[Scope, int], Layer],
        *,
        norm_offset: float = 0.0,
        embed_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(scope, config, embed_scale, logit_scale, logit_softcap)
        self.blocks = [block(scope / "model" / "layers" / index, index) for index in range(config.num_hidden_layers)]
        self.norm = RMSNorm(scope / "model" / "norm", config.hidden_size, config.rms_norm_eps, norm_offset)
        self.caches = scope.caches
        self.tp_group = scope.tp_group
        self.taps: dict[int, list[Tensor]] = {}  # By layer, buffers that receive its input.
        self.width: int = config.hidden_size

    @property
    def specs(self) -> list[AttentionSpec]:
        """In the order of their groups. A draft's layers are among them, since it is built in the same scope."""
        return list({cache.group: cache.spec for cache in self.caches}.values())

    def __call__(self, batch: Batch) -> Tensor:
        """The residual stream after the last block, [tokens, hidden]."""
        hidden = self.vocabulary.embed(batch.tokens)
        for index, block in enumerate(self.blocks):
            for tap in self.taps.get(index, ()):
                tap[: len(hidden)] = hidden
            hidden = block(hidden, batch)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden, self.norm)
