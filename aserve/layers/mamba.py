"""Mamba-2. Ranks shard it by head, and B and C by group; a single group is held by all."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch, StateCache
from aserve.errors import StartError
from aserve.kernels.mamba.mixer import mamba
from aserve.kernels.mamba.selfcheck import mamba_error
from aserve.kernels.mamba.state import MambaShape, MambaWeights
from aserve.kernels.recurrent.state import PagedState, StepIndices
from aserve.layers.conv import declare_conv
from aserve.layers.linear import Linear
from aserve.layers.norm import GroupRMSNorm, RMSNorm
from aserve.layers.parallel import SINGLE_RANK, Shard
from aserve.layers.scope import Scope


class Mamba2:
    def __init__(
        self, scope: Scope, config: Any, whole: MambaShape, *, activation: str, bias: bool, conv_bias: bool
    ) -> None:
        """`whole` is the shape over all ranks."""
        _check(whole, activation)
        self.tp_group = tp_group = scope.tp_group
        heads = tp_group.shard(whole.num_heads, "Mamba heads")
        inner = tp_group.shard(whole.num_heads, "Mamba heads", whole.head_dim)
        groups = Shard.of(whole.state_dim)
        if whole.num_groups > 1:
            groups = tp_group.shard(whole.num_groups, "Mamba groups", whole.state_dim)
        channels = inner + groups + groups
        self.in_proj = Linear(scope, config.hidden_size, {"in_proj": inner + channels + heads}, bias)
        self.out_proj = Linear(scope, inner, {"out_proj": config.hidden_size}, bias)

        self.shape = shape = whole._replace(
            num_heads=heads.size, num_groups=groups.size // whole.state_dim, max_drafts=scope.max_drafts
        )
        vector = partial(scope.param, dtype=torch.float32)
        self.weights = MambaWeights(
            conv=declare_conv(scope, channels, shape.conv_size),
            conv_bias=vector("conv1d.bias", channels) if conv_bias else _constant(scope, [0.0] * channels.size),
            A_log=vector("A_log", heads),
            dt_bias=vector("dt_bias", heads),
            D=vector("D", heads),
            dt_limits=_constant(scope, _dt_limits(config)),
        )
        weight, size = vector("norm.weight", inner), inner.size // shape.num_groups
        self.norm = GroupRMSNorm(weight, size, config.rms_norm_eps, tp_group if whole.num_groups == 1 else SINGLE_RANK)
        self.state = scope.state_cache(shape.state_size, shape.state_dim)
        scope.kernel_checks.setdefault(f"Mamba-2, {shape}", partial(_kernel_error, shape, self.state))

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        gated = mamba(
            self.in_proj(x, norm),
            self.weights,
            PagedState(self.state.storage, self.state.page_table, self.state.slot_positions),
            StepIndices(batch.rows, batch.positions, batch.chunk_bounds, batch.state_lengths),
            self.shape,
            max_chunks=batch.max_chunks,
            commits=batch.commits_state,
            use_triton=x.is_cuda,
        )
        out = self.out_proj(self.norm(gated), residual=self.tp_group.on_first_rank(residual), scale=scale)
        return self.tp_group.all_reduce(out)


def _kernel_error(shape: MambaShape, state: StateCache, dtype: torch.dtype) -> float:
    return mamba_error(shape, state.storage, dtype)


def _constant(scope: Scope, values: list[float]) -> Tensor:
    tensor = scope.empty(len(values), dtype=torch.float32)
    scope.on_finalize(lambda: tensor.copy_(torch.tensor(values, device="cpu")))
    return tensor


def _dt_limits(config: Any) -> list[float]:
    limits = list(config.time_step_limit or (0.0, math.inf))
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise StartError(f"The config's time_step_limit is {limits}, but it must be a lowest and a highest time step.")
    return limits


def _check(shape: MambaShape, activation: str) -> None:
    if shape.num_heads % shape.num_groups:
        raise StartError(
            f"The config's {shape.num_heads} Mamba heads cannot share its {shape.num_groups} groups evenly."
        )
    if activation not in ("silu", "swish"):
        raise StartError(f"Mamba with the activation {activation!r} is not supported.")
