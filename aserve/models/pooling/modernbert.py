"""ModernBERT: pre-norm, rotary positions, a gated MLP, and a window in most layers."""

from typing import Any

from torch import Tensor

from aserve.layers.embedding import VocabParallelEmbedding
from aserve.layers.encoder import EncoderAttention, EncoderMLP, Function, LayerNorm, PackedBatch
from aserve.layers.pooler import Dense
from aserve.layers.rope import rope_caches_by_layer_type
from aserve.layers.scope import Scope
from aserve.models.pooling.encoder import Encoder, EncoderFamily


def _norm(scope: Scope, config: Any) -> LayerNorm:
    return LayerNorm(scope, config.hidden_size, config.norm_eps, config.norm_bias)


class _Layer:
    def __init__(self, scope: Scope, config: Any, index: int, cos_sin_cache: Tensor) -> None:
        window = config.local_attention // 2 if config.layer_types[index] == "sliding_attention" else None
        self.attn_norm = _norm(scope / "attn_norm", config) if index else None  # The embeddings end with a norm.
        self.attn = EncoderAttention(
            scope / "attn",
            config,
            ["Wqkv"],
            "Wo",
            bias=config.attention_bias,
            window=window,
            cos_sin_cache=cos_sin_cache,
        )
        self.mlp_norm = _norm(scope / "mlp_norm", config)
        self.mlp = EncoderMLP(
            scope / "mlp", config, ("Wi", "Wo"), config.hidden_activation, config.mlp_bias, gated=True
        )

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        hidden = self.attn(self.attn_norm(hidden) if self.attn_norm else hidden, batch, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), residual=hidden)


def _encoder(scope: Scope, config: Any) -> Encoder:
    caches = rope_caches_by_layer_type(scope, config, lambda _: config.hidden_size // config.num_attention_heads)
    words = VocabParallelEmbedding(
        scope, config.vocab_size, config.hidden_size, name="embeddings.tok_embeddings.weight"
    )
    norm = _norm(scope / "embeddings.norm", config)
    layers = [
        _Layer(scope / "layers" / index, config, index, caches[config.layer_types[index]])
        for index in range(config.num_hidden_layers)
    ]
    scope.weights.ignored_prefixes += ["head.", "decoder.", "classifier."]  # Heads that an embedder does without.
    return Encoder(lambda batch: norm(words(batch.tokens)), layers, _norm(scope / "final_norm", config))


def _classifier(scope: Scope, config: Any) -> list[Function]:
    size = config.hidden_size
    return [
        Dense(scope / "head.dense", size, size, config.classifier_activation, config.classifier_bias),
        _norm(scope / "head.norm", config),
        Dense(scope / "classifier", size, config.num_labels),
    ]


MODERNBERT = EncoderFamily(_encoder, _classifier, prefix="model.")
