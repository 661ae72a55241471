"""Gated DeltaNet. Ranks shard it by key head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch, StateCache
from aserve.errors import StartError
from aserve.kernels.gated_delta.mixer import gated_delta
from aserve.kernels.gated_delta.selfcheck import gated_delta_error
from aserve.kernels.gated_delta.state import GatedDeltaShape, GatedDeltaWeights
from aserve.kernels.recurrent.state import PagedState, StepIndices
from aserve.layers.conv import declare_conv
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.scope import Scope

_GATE_ACTIVATIONS = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


class GatedDeltaNet:
    def __init__(self, scope: Scope, config: Any, interleaved: bool = False) -> None:
        """`interleaved` says that the checkpoint stores q, k, v and z, and b and a, key head by key head."""
        self.tp_group = tp_group = scope.tp_group
        k_heads, k_dim, v_dim = config.linear_num_key_heads, config.linear_key_head_dim, config.linear_value_head_dim
        ratio, self.gate_activation = _check(config)

        def by_key_head(rows_each: int) -> Shard:
            return tp_group.shard(k_heads, "key heads of linear attention", rows_each)

        key, value, scalar = by_key_head(k_dim), by_key_head(ratio * v_dim), by_key_head(ratio)
        qkvz = {"in_proj_qkv": key + key + value, "in_proj_z": value}
        ba = {"in_proj_b": scalar, "in_proj_a": scalar}
        if interleaved:
            sizes = [k_dim, k_dim, ratio * v_dim, ratio * v_dim]
            qkvz = {"in_proj_qkvz": by_key_head(sum(sizes)).deinterleave(sizes)}
            ba = {"in_proj_ba": by_key_head(2 * ratio).deinterleave([ratio, ratio])}
        # Quantized checkpoints keep the few rows of b and a in float, and those then take a product of their own.
        formats = {scope.matrix_loader.common_format(f"{name}.weight" for name in part) for part in (qkvz, ba)}
        self.in_proj_ba = Linear(scope, config.hidden_size, ba) if len(formats) > 1 else None
        self.in_proj = Linear(scope, config.hidden_size, qkvz if self.in_proj_ba else qkvz | ba)
        self.out_proj = Linear(scope, value, {"out_proj": config.hidden_size})

        conv_size = config.linear_conv_kernel_dim
        self.shape = shape = GatedDeltaShape(key.size // k_dim, scalar.size, k_dim, v_dim, conv_size, scope.max_drafts)
        self.weights = GatedDeltaWeights(
            conv=declare_conv(scope, key + key + value, conv_size),
            A_log=scope.param("A_log", scalar, dtype=torch.float32),
            dt_bias=scope.param("dt_bias", scalar, dtype=torch.float32),
            norm=scope.param("norm.weight", v_dim, dtype=torch.float32),
        )
        self.eps = config.rms_norm_eps
        self.state = scope.state_cache(shape.state_size, v_dim)
        scope.kernel_checks.setdefault(f"Gated DeltaNet, {shape}", partial(_kernel_error, shape, self.state))

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        qkvz, state = self.in_proj(x, norm), self.state
        if self.in_proj_ba is None:
            qkvz, ba = qkvz[:, : -2 * self.shape.num_v_heads], qkvz[:, -2 * self.shape.num_v_heads :]
        else:
            ba = self.in_proj_ba(x, norm)
        out = gated_delta(
            qkvz,
            ba,
            self.weights,
            PagedState(state.storage, state.page_table, state.slot_positions),
            StepIndices(batch.rows, batch.positions, batch.chunk_bounds, batch.state_lengths),
            self.shape,
            eps=self.eps,
            gate_activation=self.gate_activation,
            max_chunks=batch.max_chunks,
            commits=batch.commits_state,
            use_triton=x.is_cuda,
        )
        return self.tp_group.all_reduce(self.out_proj(out, residual=self.tp_group.on_first_rank(residual), scale=scale))


def _kernel_error(shape: GatedDeltaShape, state: StateCache, dtype: torch.dtype) -> float:
    return gated_delta_error(shape, state.storage, dtype)


def _check(config: Any) -> tuple[int, str]:
    """Returns the value heads for each key head, and the activation of the output gate."""
    ratio, rest = divmod(config.linear_num_value_heads, config.linear_num_key_heads)
    if rest or not ratio:
        raise StartError(
            f"The config's {config.linear_num_value_heads} linear value heads cannot share its "
            f"{config.linear_num_key_heads} linear key heads evenly."
        )
    gate = getattr(config, "output_gate_type", None) or "swish"
    if gate not in _GATE_ACTIVATIONS or config.hidden_act not in ("silu", "swish"):
        raise StartError(
            f"Linear attention with the hidden_act {config.hidden_act!r} and the output_gate_type {gate!r} is not "
            "supported."
        )
    return ratio, _GATE_ACTIVATIONS[gate]
