"""Compares a recurrent layer's kernels with plain torch, on a made-up step."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.launch import cdiv
from aserve.kernels.recurrent.state import PagedState, StateShape, StepIndices

_CHUNK_SLOTS = 64  # As in serving, so that the check compiles no variants of its own.

Mixer = Callable[[Tensor, list[Tensor], PagedState, StepIndices, int, bool], Tensor]
"""Takes the projected inputs, the weights, the states, the step, `max_chunks` and `use_triton`."""


class Entry(NamedTuple):
    """One request's tokens in a step."""

    start: int
    size: int
    is_chunk: bool = True
    slot_positions: tuple[int, int, int, int] = (0, 0, 0, 0)
    lag: int = 0  # Of a decode's state, in accepted drafts.


def usual_entries(drafts: int) -> list[Entry]:
    """Decodes, a first chunk that takes a snapshot, and a short chunk after a prefix hit."""
    return [
        Entry(70, 1 + drafts, is_chunk=False, lag=drafts),
        Entry(1, 1, is_chunk=False),
        Entry(0, 90, slot_positions=(64, 0, 0, 0)),
        Entry(64, 2, slot_positions=(0, 0, 0, 64)),
    ]


def mixer_error(
    mixer: Mixer,
    shape: StateShape,
    pool: Tensor,
    dtype: torch.dtype,
    entries: list[Entry],
    out_features: int,
    make_weights: Callable[[Callable[..., Tensor]], list[Tensor]],
) -> float:
    """The largest relative error of any page of state or any token's output; a tiny output counts as half the mean.

    `pool` shows the pages' geometry, and `make_weights` gets a seeded `randn`.
    """
    random = torch.Generator().manual_seed(0)

    def randn(*size: int) -> Tensor:
        return torch.randn(size, generator=random, device="cpu")

    def integers(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    padding = [0] * 3
    by_token = [(row, entry, depth) for row, entry in enumerate(entries, 1) for depth in range(entry.size)]
    chunk_sizes = [entry.size for entry in entries if entry.is_chunk]
    bounds = list(accumulate(chunk_sizes, initial=len(by_token) - sum(chunk_sizes)))
    step = [
        integers([row for row, _, _ in by_token] + padding),
        integers([entry.start + depth for _, entry, depth in by_token] + padding),
        integers(bounds + bounds[-1:] * (_CHUNK_SLOTS + 1 - len(bounds))),
        integers([entry.start - entry.lag for _, entry, _ in by_token] + padding),
    ]
    num_pages = (len(entries) + 1) * 4 * cdiv(shape.state_size, pool.shape[1])
    pages = torch.randperm(num_pages, generator=random, device="cpu").view(len(entries) + 1, 4, -1)
    tables = torch.cat([integers([(0,) * 4, *(entry.slot_positions for entry in entries)]), pages.flatten(1).int()], 1)
    storage = randn(num_pages, pool.shape[1]) * 0.3
    projected = randn(len(by_token) + len(padding), shape.ring_channels + out_features).to(dtype)
    weights = make_weights(randn)

    def run(device: torch.device, use_triton: bool) -> tuple[Tensor, Tensor]:
        own = torch.empty_strided(storage.shape, pool.stride(), device=device).copy_(storage)
        table, inputs = tables.to(device), projected.to(device, dtype if use_triton else torch.float32)
        rows, positions, chunk_bounds, state_lengths = (part.to(device) for part in step)
        paged = PagedState(own, table[:, 4:].unflatten(1, (4, -1)), table[:, :4])
        indices = StepIndices(rows, positions, chunk_bounds, state_lengths if shape.max_drafts else None)
        out = mixer(inputs, [weight.to(device) for weight in weights], paged, indices, len(chunk_sizes), use_triton)
        # Rows of the ring that no later step reads may differ, so only the recurrent states are compared.
        states = own.cpu()[pages].flatten(2)[..., : shape.ring_start]
        return out[: len(by_token)].cpu().float(), states

    out, states = run(pool.device, use_triton=True)
    expected_out, expected_states = run(torch.device("cpu"), use_triton=False)
    # A prompt's first output scales with one dot product, which may nearly cancel and leave only rounding error.
    norms = expected_out.norm(dim=-1)
    out_errors = (out - expected_out).norm(dim=-1) / norms.clamp(min=norms.mean() / 2)
    state_errors = (states - expected_states).norm(dim=-1) / expected_states.norm(dim=-1)
    return torch.maximum(out_errors.max(), state_errors.max()).item()
