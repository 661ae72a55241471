"""The decoder layer and the stack that every family is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from aserve.attention.base import AttentionLayer, Batch
from aserve.checkpoint.loading import check_weights, load_weights
from aserve.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope
from aserve.layers.weights import Tensors

Layer = Callable[..., Tensor]
"""Takes the residual stream, the batch, and its own input if the model has a `per_layer_embedding`."""


class Sublayer(Protocol):
    """Attention, an MLP or a mixture of experts: `residual + scale * f(norm(x))`, summed over the ranks.

    It takes the norm and the residual so that its kernels can fuse them. The residual is consumed.
    """

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor: ...


class TransformerLayer(ABC):
    """Attention, which writes the cache, and then a feed-forward branch, which takes each token on its own."""

    def __call__(self, hidden: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
        return self.feed_forward(self.attend(hidden, batch), batch, *inputs)

    @abstractmethod
    def attend(self, hidden: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def feed_forward(self, hidden: Tensor, batch: Batch) -> Tensor: ...

    def forward_for_logits(self, indices: Tensor, hidden: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
        """For the last layer. Every token's KV is cached, but only the tokens at `indices` pass the MLP."""
        if not len(indices):  # A long prompt's early chunk, whose attention output nothing reads either.
            return self.attend(hidden, replace(batch, attend=_skip_attention))
        hidden, kept = self.attend(hidden, batch), replace(batch, rows=batch.rows[indices])
        hidden[indices] = self.feed_forward(hidden[indices], kept, *(own[indices] for own in inputs))
        return hidden


def _skip_attention(layer: AttentionLayer, queries: Tensor) -> Tensor:
    return queries.new_zeros((*queries.shape[:2], layer.spec.v_head_dim))


class DecoderLayer(TransformerLayer):
    """Two pre-norm residual branches."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        self_attn: Sublayer,
        mlp: Sublayer,
        residual_scale: float = 1.0,
        norm_offset: float = 0.0,
    ) -> None:
        self.self_attn = self_attn
        self.mlp = mlp
        self.residual_scale = residual_scale
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(scope / "input_layernorm", hidden_size, eps, norm_offset)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", hidden_size, eps, norm_offset)

    def attend(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.self_attn(hidden, batch, self.input_layernorm, hidden, self.residual_scale)

    def feed_forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.mlp(hidden, batch, self.post_attention_layernorm, hidden, self.residual_scale)


class Decoder:
    def __init__(
        self,
        scope: Scope,
        config: Any,
        make_layer: Callable[[Scope, int], Layer],
        *,
        norm_offset: float = 0.0,
        embed_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
        per_layer_embedding: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.config = config
        self.per_layer_embedding = per_layer_embedding
        self.hidden_size: int = config.hidden_size
        vocab_size, tied = config.vocab_size, config.tie_word_embeddings
        self.embed_tokens = VocabParallelEmbedding(scope, vocab_size, self.hidden_size, scale=embed_scale, tied=tied)
        self.lm_head = ParallelLMHead(
            scope,
            vocab_size,
            self.hidden_size,
            tied_to=self.embed_tokens if tied else None,
            scale=logit_scale,
            softcap=logit_softcap,
        )
        self.layers = [make_layer(scope / "model.layers" / index, index) for index in range(config.num_hidden_layers)]
        self.norm = RMSNorm(scope / "model.norm", self.hidden_size, config.rms_norm_eps, norm_offset)
        self.weights = scope.weights
        # In these three, a draft's entries follow the model's own.
        self.attention_layers = scope.attention_layers
        self.state_caches = scope.state_caches
        self.kernel_checks = scope.kernel_checks
        self.aux_hidden_states: dict[int, list[Tensor]] = {}  # By layer, buffers that receive its input.

    def check(self, tensors: Tensors) -> set[str]:
        """Raises the StartError that `load` would, or returns the names that it would load."""
        return check_weights(self.weights, tensors)

    def load(self, tensors: Tensors, on_progress: Callable[[int, int], None] | None = None) -> None:
        """Overwrites all weights in place, or none if a tensor is missing, unexpected or misshapen."""
        load_weights(self.weights, tensors, on_progress=on_progress)

    def __call__(self, batch: Batch) -> Tensor:
        """The residual stream after the last layer, [tokens, hidden_size]."""
        tokens, images = batch.tokens, batch.images
        hidden = self.embed_tokens(tokens)
        if images:
            hidden = torch.where(images.mask, images.features[0], hidden)
            if self.per_layer_embedding:
                tokens = tokens.masked_fill(images.mask[:, 0], self.config.pad_token_id or 0)
        for index, (layer, inputs) in enumerate(zip(self.layers, self.layer_inputs(tokens, hidden), strict=True)):
            for buffer in self.aux_hidden_states.get(index, ()):
                buffer[: len(hidden)] = hidden
            if batch.logits_indices is not None and layer is self.layers[-1] and isinstance(layer, TransformerLayer):
                hidden = layer.forward_for_logits(batch.logits_indices, hidden, batch, *inputs)
            else:
                hidden = layer(hidden, batch, *inputs)
            if images and index + 1 < len(images.features):  # DeepStack.
                hidden = torch.where(images.mask, hidden + images.features[index + 1], hidden)
        return hidden

    def layer_inputs(self, tokens: Tensor, embedded: Tensor) -> list[tuple[Tensor, ...]]:
        if self.per_layer_embedding is None:
            return [()] * len(self.layers)
        return [(own,) for own in self.per_layer_embedding(tokens, embedded).unbind(1)]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, self.norm)
