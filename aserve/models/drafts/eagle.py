"""The EAGLE heads."""

from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.embedding import EMBED_TOKENS, ParallelLMHead, VocabParallelEmbedding
from aserve.layers.linear import Linear
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.drafts.base import DraftModel, TiedHead


class Eagle(TiedHead):
    """EAGLE and EAGLE-2, whose first layer has no input norm."""

    follows_quantization_flag = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        top = scope / "model" if scope.has("model.fc.weight") else scope
        self.fc = Linear(top, 2 * self.hidden_size, {"fc": self.hidden_size}, top.has("fc.bias"))
        cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
        first, *later = (scope / "model.layers" / index for index in range(config.num_hidden_layers))
        self.self_attn, self.mlp = _sublayers(first, config, cos_sin_cache)
        self.mlp_norm = RMSNorm(first / "post_attention_layernorm", self.hidden_size, config.rms_norm_eps)
        self.layers = [DecoderLayer(layer, config, *_sublayers(layer, config, cos_sin_cache)) for layer in later]

    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        hidden = self.fc(torch.cat([self.embed_tokens(batch.tokens), hidden], dim=1))
        hidden = self.self_attn(hidden, batch, None, hidden)
        hidden = self.mlp(hidden, batch, self.mlp_norm, hidden)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden


class Eagle3(DraftModel):
    """It reads three of the target's layers, and has its own `lm_head` over a part of the vocabulary."""

    follows_quantization_flag = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self.hidden_size = hidden_size = target.hidden_size
        self.aux_layers = _aux_layers(config, len(target.layers))
        self.fc = Linear(scope, len(self.aux_layers) * hidden_size, {"fc": hidden_size})
        layer = scope / ("model.layers.0" if scope.has("model.layers.0.hidden_norm.weight") else "midlayer")
        cos_sin_cache, eps = rope_cache(scope, config, get_head_dim(config)), config.rms_norm_eps
        self.self_attn, self.mlp = _sublayers(layer, config, cos_sin_cache, in_features=2 * hidden_size)
        self.input_layernorm = RMSNorm(layer / "input_layernorm", hidden_size, eps)
        self.hidden_norm = RMSNorm(layer / "hidden_norm", hidden_size, eps)
        self.mlp_norm = RMSNorm(layer / "post_attention_layernorm", hidden_size, eps)
        self.norm = RMSNorm(scope / "model.norm", hidden_size, eps)

        self._vocab_size = vocab_size = target_config.vocab_size
        if scope.has(EMBED_TOKENS):
            self.embed_tokens = VocabParallelEmbedding(scope, vocab_size, hidden_size)
        else:
            self.embed_tokens = target.embed_tokens.unscaled()
        draft_vocab_size = getattr(config, "draft_vocab_size", None) or vocab_size
        self.lm_head = ParallelLMHead(scope, draft_vocab_size, hidden_size)

        def to_target_ids(d2t: Tensor) -> Tensor:
            """The checkpoint stores each target id less the draft's own id."""
            return (torch.arange(len(d2t), device=d2t.device) + d2t).clamp(0, vocab_size - 1)

        self._target_ids = None
        if draft_vocab_size != vocab_size:
            self._target_ids = scope.param("d2t", draft_vocab_size, dtype=torch.int64, transform=to_target_ids)

    def combine_hidden_states(self, target_hidden: Tensor) -> Tensor:
        return self.fc(target_hidden)

    def __call__(self, batch: Batch, hidden: Tensor) -> Tensor:
        joined = torch.cat([self.input_layernorm(self.embed_tokens(batch.tokens)), self.hidden_norm(hidden)], dim=1)
        hidden = self.self_attn(joined, batch, None, hidden)
        return self.mlp(hidden, batch, self.mlp_norm, hidden)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden, self.norm)
        if self._target_ids is None:
            return logits
        impossible = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return impossible.index_copy_(1, self._target_ids, logits)


def _aux_layers(config: Any, num_layers: int) -> tuple[int, ...]:
    """The config names layers by their outputs, and we by their inputs."""
    name = "eagle_aux_hidden_state_layer_ids"
    outputs = (getattr(config, "eagle_config", None) or {}).get(name) or getattr(config, name, None)
    layers = tuple(index + 1 for index in outputs) if outputs else (2, num_layers // 2, num_layers - 3)
    if not all(0 <= layer < num_layers for layer in layers):
        raise StartError(f"It reads the inputs of layers {layers}, but the model has {num_layers} layers.")
    return layers


def _sublayers(
    scope: Scope, config: Any, cos_sin_cache: Tensor, in_features: int | None = None
) -> tuple[Attention, GatedMLP]:
    if not hasattr(config, "hidden_act"):
        raise StartError(f"A {config.model_type} is not an EAGLE head; try --speculative-algorithm STANDALONE.")
    mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    attention = Attention(
        scope / "self_attn",
        config,
        cos_sin_cache,
        qkv_bias=scope.has("self_attn.q_proj.bias"),
        output_bias=scope.has("self_attn.o_proj.bias"),
        qk_norm=scope.has("self_attn.q_norm.weight"),
        in_features=in_features,
    )
    return attention, mlp
