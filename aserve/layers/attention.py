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
        head_norms: bool = False,
        fused: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        inputs: int | None = None,
    ) -> None:
        heads, width = config.num_attention_heads, get_head_dim(config)
        self.tp_group = scope.tp_group
        queries = scope.tp_group.cut(heads, "attention heads", width)
        keys = scope.tp_group.cut_or_repeat(config.num_key_value_heads or heads, "key-value heads", width)
        heads, kv_heads = queries.size // width, keys.size // width
        parts = {"qkv_proj": queries + keys + keys} if fused else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = Linear(scope, inputs or config.hidden_size, parts, qkv_bias)
        self.output = Linear(scope, queries, {"o_proj": config.hidden_size}, output_bias)
        self.cos_sin_cache = cos_sin_cache
        self.eps = config.rms_norm_eps
        self.norm_weights = None
        if head_norms:
            self.norm_weights = torch.stack(
                [RMSNorm(scope / name, width, self.eps).norm_weight for name in ("q_norm", "k_norm")]
            )
        if window is not None and window >= scope.context_length:
            window = None
        spec = AttentionSpec(heads, kv_heads, width, width, scope.dtype, scale or width**-0.5, window, softcap)
        self.cache = scope.cache(spec)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        storage = self.cache.storage
        queries = rope_and_cache(
            self.qkv(x, norm),
            storage,
            batch.page_table,
            batch.rows,
            batch.positions,
            self.cos_sin_cache,
            self.norm_weights,
            self.eps,
        )
        mixed = batch.attend[self.cache.group](queries, storage)
        return self.tp_group.all_reduce(
            self.output(mixed.flatten(1), residual=self.tp_group.once(residual), scale=scale)
        )
