from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch
from aserve.kernels.attention.rope import rope_and_cache
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope


def get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        cos_sin_cache: Tensor,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        fused: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        in_features: int | None = None,
    ) -> None:
        """`fused` says that the checkpoint stores q, k and v as one projection."""
        self.tp_group = tp_group = scope.tp_group
        num_heads, head_dim = config.num_attention_heads, get_head_dim(config)
        q = tp_group.shard(num_heads, "attention heads", head_dim)
        kv = tp_group.shard_or_replicate(config.num_key_value_heads or num_heads, "key-value heads", head_dim)
        outputs = {"qkv_proj": q + kv + kv} if fused else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = Linear(scope, in_features or config.hidden_size, outputs, qkv_bias)
        self.o_proj = Linear(scope, q, {"o_proj": config.hidden_size}, output_bias)
        self.cos_sin_cache = cos_sin_cache
        self.eps = config.rms_norm_eps
        self.qk_norm_weights = None
        if qk_norm:
            self.qk_norm_weights = scope.empty(2, head_dim, dtype=torch.float32)
            scope.param("q_norm.weight", head_dim, into=self.qk_norm_weights[0])
            scope.param("k_norm.weight", head_dim, into=self.qk_norm_weights[1])
        spec = AttentionSpec(
            heads=q.size // head_dim,
            kv_heads=kv.size // head_dim,
            head_dim=head_dim,
            v_head_dim=head_dim,
            dtype=scope.dtype,
            scale=scale or head_dim**-0.5,
            window=window if window and window < scope.context_length else None,
            softcap=softcap,
        )
        self.attn = scope.attention_layer(spec)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        cache = self.attn.cache
        queries = rope_and_cache(
            self.qkv_proj(x, norm),
            cache.storage,
            cache.page_table,
            batch.rows,
            batch.positions,
            self.cos_sin_cache,
            self.qk_norm_weights,
            self.eps,
        )
        out = batch.attend(self.attn, queries).flatten(1)
        return self.tp_group.all_reduce(self.o_proj(out, residual=self.tp_group.on_first_rank(residual), scale=scale))
