"""Compares the Gated DeltaNet kernels with plain torch, on a model's own shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.kernels.gated_delta.mixer import gated_delta
from aserve.kernels.gated_delta.state import GatedDeltaShape, GatedDeltaWeights
from aserve.kernels.recurrent.selfcheck import Entry, mixer_error, usual_entries
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)


def gated_delta_error(shape: GatedDeltaShape, pool: Tensor, dtype: torch.dtype) -> float:
    return step_error(shape, pool, dtype, usual_entries(shape.max_drafts))


def step_error(
    shape: GatedDeltaShape, pool: Tensor, dtype: torch.dtype, entries: list[Entry], commits: bool = True
) -> float:
    heads = shape.num_v_heads

    def make_weights(randn: Callable[..., Tensor]) -> list[Tensor]:
        return [
            randn(shape.conv_size, shape.conv_channels) / 2,
            randn(heads) - 2,
            randn(heads),
            randn(shape.head_v_dim),
        ]

    def mixer(
        inputs: Tensor, weights: list[Tensor], paged: PagedState, step: StepIndices, max_chunks: int, use_triton: bool
    ) -> Tensor:
        return gated_delta(
            inputs[:, : -2 * heads],
            inputs[:, -2 * heads :],
            GatedDeltaWeights(*weights),
            paged,
            step,
            shape,
            eps=1e-6,
            gate_activation="silu",
            max_chunks=max_chunks,
            commits=commits,
            use_triton=use_triton,
        )

    return mixer_error(mixer, shape, pool, dtype, entries, heads * shape.head_v_dim, make_weights)
