"""Compares the Mamba-2 kernels with plain torch, on a model's own shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.kernels.mamba.mixer import mamba
from aserve.kernels.mamba.state import MambaShape, MambaWeights
from aserve.kernels.recurrent.selfcheck import Entry, mixer_error, usual_entries
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)


def mamba_error(
    shape: MambaShape, pool: Tensor, dtype: torch.dtype, entries: list[Entry] | None = None, commits: bool = True
) -> float:
    heads, channels = shape.num_heads, shape.conv_channels

    def make_weights(randn: Callable[..., Tensor]) -> list[Tensor]:
        dt_limits = torch.tensor([0.1, 2.0], device="cpu")
        conv = [randn(shape.conv_size, channels) / 2, randn(channels) / 2]
        return [*conv, randn(heads) - 3, randn(heads), randn(heads), dt_limits]

    def mixer(
        zxbcdt: Tensor, weights: list[Tensor], paged: PagedState, step: StepIndices, max_chunks: int, use_triton: bool
    ) -> Tensor:
        own = MambaWeights(*weights)
        return mamba(zxbcdt, own, paged, step, shape, max_chunks=max_chunks, commits=commits, use_triton=use_triton)

    entries = entries or usual_entries(shape.max_drafts)
    return mixer_error(mixer, shape, pool, dtype, entries, shape.inner_size, make_weights)
