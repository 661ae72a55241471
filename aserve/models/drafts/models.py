"""Models that guess the target's next tokens.

All but a standalone model are heads: they take the target's state at one position with the token of the next, and
predict the token after that. Each returns a state from which it makes logits and takes its own next step.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.gemm.linear import fused_linear
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.embedding import read_token_rows
from aserve.layers.linear import Linear
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Block, Decoder
from aserve.models.families.deepseek import deepseek_block, deepseek_heads
from aserve.models.registry import find_family


class DraftModel(ABC):
    is_head = True
    converts_to_8_bits = True  # Under --quantization.
    taps: tuple[int, ...] = ()  # Target layers whose inputs it reads, side by side, instead of the last one's output.
    width: int

    @abstractmethod
    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None: ...

    def read_target(self, features: Tensor) -> Tensor:
        """The state that stands for the target's, from the target's residual stream."""
        return features

    @abstractmethod
    def __call__(self, batch: Batch, state: Tensor) -> Tensor:
        """The state is consumed."""

    @abstractmethod
    def logits(self, state: Tensor) -> Tensor:
        """Over the target's vocabulary."""


class Standalone(DraftModel):
    is_head = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self._decoder = find_family(config)(scope, config)
        self._spare = target_config.vocab_size - config.vocab_size  # Sizes of one family pad the vocabulary unequally.
        self._last_token = config.vocab_size - 1
        self.width = self._decoder.width

    def __call__(self, batch: Batch, state: Tensor) -> Tensor:
        if self._spare > 0:
            batch.tokens.clamp_(max=self._last_token)
        return self._decoder(batch)

    def logits(self, state: Tensor) -> Tensor:
        logits = self._decoder.logits(state)
        return F.pad(logits, (0, self._spare), value=-torch.inf) if self._spare else logits


class _SharingHead(DraftModel):
    """A head that starts from the target's normalised state, and borrows its embedding and its logits."""

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self._vocabulary = target.vocabulary
        self._target_norm = target.norm
        self.width = target.width

    def read_target(self, features: Tensor) -> Tensor:
        return self._target_norm(features)

    def logits(self, state: Tensor) -> Tensor:
        return self._vocabulary.logits(state, None)


class NextN(_SharingHead):
    """DeepSeek's multi-token prediction layer: after the last layer of the checkpoint, or alone in an export."""

    @staticmethod
    def suits(config: Any) -> bool:
        return config.model_type in ("deepseek_v2", "deepseek_v3")

    @staticmethod
    def is_among(names: Collection[str]) -> bool:
        return any(name.endswith(".eh_proj.weight") for name in names)

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        layers = scope / "model" / "layers"
        layer = layers / (0 if layers.has("0.eh_proj.weight") else target_config.num_hidden_layers)
        self._join = Linear(layer, 2 * self.width, {"eh_proj": self.width})
        self._token_norm, self._state_norm, self._norm = (
            RMSNorm(layer / name, self.width, config.rms_norm_eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self._block = deepseek_block(layer, config, deepseek_heads(scope, config), dense=False)

    def __call__(self, batch: Batch, state: Tensor) -> Tensor:
        joined = torch.cat([self._token_norm(self._vocabulary.embed(batch.tokens)), self._state_norm(state)], dim=1)
        return self._norm(self._block(self._join(joined), batch))


class Eagle(_SharingHead):
    """EAGLE and EAGLE-2, whose first layer has no input norm."""

    converts_to_8_bits = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        super().__init__(scope, config, target, target_config)
        top = scope / "model" if scope.has("model.fc.weight") else scope
        self._join = Linear(top, 2 * self.width, {"fc": self.width}, top.has("fc.bias"))
        cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
        first, *later = (scope / "model" / "layers" / index for index in range(config.num_hidden_layers))
        self._attention, self._mlp = _attention_and_mlp(first, config, cos_sin_cache)
        self._mlp_norm = RMSNorm(first / "post_attention_layernorm", self.width, config.rms_norm_eps)
        self._blocks = [Block(layer, config, *_attention_and_mlp(layer, config, cos_sin_cache)) for layer in later]

    def __call__(self, batch: Batch, state: Tensor) -> Tensor:
        state = self._join(torch.cat([self._vocabulary.embed(batch.tokens), state], dim=1))
        state = self._attention(state, batch, None, state)
        state = self._mlp(state, self._mlp_norm, state)
        for block in self._blocks:
            state = block(state, batch)
        return state


class Eagle3(DraftModel):
    """It reads three of the target's layers, and has its own logits over a part of the vocabulary."""

    converts_to_8_bits = False

    def __init__(self, scope: Scope, config: Any, target: Decoder, target_config: Any) -> None:
        self.width = width = target.width
        depth, options = len(target.blocks), getattr(config, "eagle_config", None) or {}
        outputs = options.get(name := "eagle_aux_hidden_state_layer_ids") or getattr(config, name, None)
        self.taps = tuple(index + 1 for index in outputs) if outputs else (2, depth // 2, depth - 3)
        if not all(0 <= tap < depth for tap in self.taps):
            raise StartError(f"It reads the inputs of layers {self.taps}, but the model has {depth} layers.")
        self._fuse = Linear(scope, len(self.taps) * width, {"fc": width})
        layer = scope / "model" / "layers" / 0 if scope.has("model.layers.0.hidden_norm.weight") else scope / "midlayer"
        cos_sin_cache = rope_cache(scope, config, get_head_dim(config))
        self._attention, self._mlp = _attention_and_mlp(layer, config, cos_sin_cache, inputs=2 * width)
        self._token_norm, self._state_norm, self._mlp_norm = (
            RMSNorm(layer / name, width, config.rms_norm_eps)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._norm = RMSNorm(scope / "model" / "norm", width, config.rms_norm_eps)

        self._vocabulary_size = size = target_config.vocab_size
        own_table = scope.has(table := "model.embed_tokens.weight")
        self._table = read_token_rows(scope, table, size, width) if own_table else target.vocabulary.table
        count = getattr(config, "draft_vocab_size", None) or size
        self._head = read_token_rows(scope, "lm_head.weight", count, width)
        self._tp_group, self._count = scope.tp_group, count
        self._target_ids = None
        if count != size and scope.device.type != "meta":
            ids = torch.arange(count, device=scope.device) + scope.read("d2t", count, dtype=torch.int64)
            self._target_ids = ids.clamp_(0, size - 1)

    def read_target(self, features: Tensor) -> Tensor:
        return self._fuse(features)

    def __call__(self, batch: Batch, state: Tensor) -> Tensor:
        joined = torch.cat(
            [self._token_norm(self._tp_group.look_up(batch.tokens, self._table)), self._state_norm(state)], dim=1
        )
        state = self._attention(joined, batch, None, state)
        return self._mlp(state, self._mlp_norm, state)

    def logits(self, state: Tensor) -> Tensor:
        logits = fused_linear(
            state, self._head, norm_weight=self._norm.norm_weight, eps=self._norm.eps, dtype=torch.float32
        )
        logits = self._tp_group.join_columns(logits, self._count)
        if self._target_ids is None:
            return logits
        return logits.new_full((len(logits), self._vocabulary_size), -torch.inf).index_copy_(
            1, self._target_ids, logits
        )


def _attention_and_mlp(scope: Scope, config: Any, cos_sin_cache: Tensor, **options: int) -> tuple[Attention, GatedMLP]:
    if not hasattr(config, "hidden_act"):
        raise StartError(f"A {config.model_type} is not an EAGLE head; try --speculative-algorithm STANDALONE.")
    own = scope / "self_attn"
    stored = {"qkv_bias": "q_proj.bias", "output_bias": "o_proj.bias", "head_norms": "q_norm.weight"}
    settings: dict[str, Any] = {**options, **{option: own.has(name) for option, name in stored.items()}}
    mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return Attention(own, config, cos_sin_cache, **settings), mlp
