"""MiniMax-M2: a Mixtral with sigmoid routing, partial RoPE, and norms that span all query heads and all key heads."""

from typing import Any

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention
from aserve.layers.linear import Linear
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.norm import GroupRMSNorm, RMSNorm
from aserve.layers.rope import rope_cache
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, DecoderLayer
from aserve.models.families.mixtral import mixtral_moe_name


def minimax_m2(scope: Scope, config: Any) -> Decoder:
    if (scoring := getattr(config, "scoring_func", "sigmoid")) != "sigmoid":
        raise StartError(f"The config's scoring_func is {scoring!r}, but a minimax_m2 routes only by sigmoid.")
    cos_sin_cache = rope_cache(scope, config, config.head_dim, allow_partial=True)
    routing, name = Routing(config.num_experts_per_tok, normalize=True, sigmoid=True), mixtral_moe_name(scope)

    def make_layer(scope: Scope, index: int) -> DecoderLayer:
        self_attn = Attention(scope / "self_attn", config, cos_sin_cache)
        self_attn.qkv_proj = _NormedQKV(scope / "self_attn", config, self_attn.qkv_proj)  # type: ignore[assignment]
        experts = Experts(
            scope / name,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_experts=config.num_local_experts,
            activation=config.hidden_act,
            names=("w1", "w3", "w2"),
        )
        router = Router(scope / name, routing, experts, correction_bias="e_score_correction_bias")
        return DecoderLayer(scope, config, self_attn, FusedMoE(router, experts))

    return Decoder(scope, config, make_layer)


class _NormedQKV:
    def __init__(self, scope: Scope, config: Any, qkv_proj: Linear) -> None:
        q = scope.tp_group.shard(config.num_attention_heads, "attention heads", config.head_dim)
        k = scope.tp_group.shard_or_replicate(config.num_key_value_heads, "key-value heads", config.head_dim)
        weight = scope.empty(q.size + k.size, dtype=torch.float32)
        scope.param("q_norm.weight", q, into=weight[: q.size])
        scope.param("k_norm.weight", k, into=weight[q.size :])
        # Every key head is on equally many ranks, so the average over the ranks is right for replicated ones too.
        self.qkv_proj, self.qk_norm = qkv_proj, GroupRMSNorm(weight, q.size, config.rms_norm_eps, scope.tp_group)

    def __call__(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        return self.qk_norm(self.qkv_proj(x, norm))
