"""Ministral 3 and Devstral 2: a Mistral whose queries grow with each multiple of the original context."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import AttentionLayer, Batch
from aserve.errors import StartError
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer, Sublayer


def ministral3(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache, query_scales = rope_cache(scope, config, get_head_dim(config)), _query_scales(scope, config)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        attention = Attention(scope / "self_attn", config, cos_sin_cache, window=config.sliding_window)
        self_attn: Sublayer = attention if query_scales is None else _ScaledQueries(attention, query_scales)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
        return DecoderLayer(scope, config, self_attn, mlp)

    return Decoder(scope, config, make_layer)


class _ScaledQueries:
    def __init__(self, attention: Attention, scales: Tensor) -> None:
        self.attention, self.scales = attention, scales

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        def attend(layer: AttentionLayer, queries: Tensor) -> Tensor:
            return batch.attend(layer, queries.mul_(self.scales.index_select(0, batch.positions)))

        return self.attention(x, replace(batch, attend=attend), norm, residual, scale)


def _query_scales(scope: Scope, config: Any) -> Tensor | None:
    """[positions, 1, 1], or None if all would be 1."""
    beta = config.rope_parameters.get("llama_4_scaling_beta")
    original = config.rope_parameters.get("original_max_position_embeddings")
    if beta and (type(beta) not in (int, float) or not original):
        raise StartError(
            "The config's llama_4_scaling_beta must be a number, with an original_max_position_embeddings."
        )
    if not beta or scope.context_length <= original:
        return None
    scales = torch.empty((scope.context_length, 1, 1), dtype=torch.float32, device=scope.device)

    def fill() -> None:
        multiples = torch.arange(len(scales), device=scales.device) // original
        scales[:, 0, 0] = 1 + beta * multiples.float().log1p()

    scope.on_finalize(fill)
    return scales
