"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in their first position and their classifier's names."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.layers.embedding import VocabParallelEmbedding
from aserve.layers.encoder import EncoderAttention, EncoderMLP, Function, LayerNorm, PackedBatch
from aserve.layers.pooler import Dense
from aserve.layers.scope import Scope
from aserve.models.pooling.encoder import Encoder, EncoderFamily


class _Embeddings:
    def __init__(self, scope: Scope, config: Any, first_position: int) -> None:
        def table(name: str, rows: int) -> VocabParallelEmbedding:
            return VocabParallelEmbedding(scope, rows, config.hidden_size, name=f"{name}_embeddings.weight")

        self.words = table("word", config.vocab_size)
        self.positions = table("position", config.max_position_embeddings)
        self.token_types = table("token_type", config.type_vocab_size)
        self.norm = LayerNorm(scope / "LayerNorm", config.hidden_size, config.layer_norm_eps)
        self.first_position, self.last_type = first_position, config.type_vocab_size - 1

    def __call__(self, batch: PackedBatch) -> Tensor:
        # A tokenizer may mark a pair's second text although the model has only one type.
        hidden = self.words(batch.tokens) + self.token_types(batch.token_types.clamp(max=self.last_type))
        return self.norm(hidden, residual=self.positions(self._position_ids(batch)))

    def _position_ids(self, batch: PackedBatch) -> Tensor:
        """RoBERTa counts from its padding token's id and skips that token, even where a text spells it out."""
        if not self.first_position:
            return batch.positions
        pad = self.first_position - 1
        is_counted = (batch.tokens != pad).long()
        counted = is_counted.cumsum(0)
        starts = torch.arange(len(counted), device=counted.device) - batch.positions
        return pad + is_counted * (counted - (counted - is_counted)[starts])


class _Layer:
    """Two post-norm residual branches."""

    def __init__(self, scope: Scope, config: Any) -> None:
        size, eps = config.hidden_size, config.layer_norm_eps
        qkv = ("self.query", "self.key", "self.value")
        self.attention = EncoderAttention(scope / "attention", config, qkv, "output.dense")
        self.attention_norm = LayerNorm(scope / "attention.output.LayerNorm", size, eps)
        self.mlp = EncoderMLP(scope, config, ("intermediate.dense", "output.dense"), config.hidden_act)
        self.mlp_norm = LayerNorm(scope / "output.LayerNorm", size, eps)

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        hidden = self.attention_norm(self.attention(hidden, batch), residual=hidden)
        return self.mlp_norm(self.mlp(hidden), residual=hidden)


def _encoder(scope: Scope, config: Any, first_position: int = 0) -> Encoder:
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        raise StartError(f"The config has the position_embedding_type {kind!r}, but aserve runs only 'absolute'.")
    if config.is_decoder:
        raise StartError(f"The config sets is_decoder, but aserve runs a {config.model_type} only as an encoder.")
    scope.weights.renames |= {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
    scope.weights.ignored_prefixes += ["embeddings.position_ids", "embeddings.token_type_ids", "pooler."]
    scope.weights.ignored_prefixes += ["cls.", "lm_head.", "classifier."]  # Heads that an embedder does without.
    layers = [_Layer(scope / "encoder.layer" / index, config) for index in range(config.num_hidden_layers)]
    return Encoder(_Embeddings(scope / "embeddings", config, first_position), layers)


def _classifier(dense: str, output: str, scope: Scope, config: Any) -> list[Function]:
    size = config.hidden_size
    return [Dense(scope / dense, size, size, "tanh"), Dense(scope / output, size, config.num_labels)]


def _after_padding(config: Any) -> int:
    if type(config.pad_token_id) is not int or not 0 <= config.pad_token_id < config.max_position_embeddings - 2:
        raise StartError(f"The config has pad_token_id {config.pad_token_id!r}, but the positions count from it.")
    return config.pad_token_id + 1


BERT = EncoderFamily(_encoder, partial(_classifier, "pooler.dense", "classifier"), prefix="bert.")
ROBERTA = EncoderFamily(
    lambda scope, config: _encoder(scope, config, _after_padding(config)),
    partial(_classifier, "classifier.dense", "classifier.out_proj"),
    prefix="roberta.",
    first_position=_after_padding,
)
