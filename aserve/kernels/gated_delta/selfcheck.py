"""Compares the Gated DeltaNet kernels with plain torch, on a model's own shapes."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.gated_delta.mixer import gated_delta
from aserve.kernels.gated_delta.state import GatedDeltaShape, GatedDeltaWeights, PagedState, StepIndices
from aserve.kernels.launch import cdiv

_CHUNK_SLOTS = 64  # As in serving, so that the check compiles no variants of its own.


class Entry(NamedTuple):
    """One request's tokens in a step."""

    start: int
    size: int
    is_chunk: bool = True
    slot_positions: tuple[int, int, int, int] = (0, 0, 0, 0)
    lag: int = 0  # Of a decode's state, in accepted drafts.


def gated_delta_error(shape: GatedDeltaShape, pool: Tensor, dtype: torch.dtype) -> float:
    """Decodes, a first chunk that takes a snapshot, and a short chunk after a prefix hit."""
    drafts = shape.max_drafts
    entries = [
        Entry(70, 1 + drafts, is_chunk=False, lag=drafts),
        Entry(1, 1, is_chunk=False),
        Entry(0, 90, slot_positions=(64, 0, 0, 0)),
        Entry(64, 2, slot_positions=(0, 0, 0, 64)),
    ]
    return step_error(shape, pool, dtype, entries)


def step_error(
    shape: GatedDeltaShape, pool: Tensor, dtype: torch.dtype, entries: list[Entry], commits: bool = True
) -> float:
    """The largest relative error of any token's output or any page of state. `pool` shows the pages' geometry."""
    random = torch.Generator().manual_seed(0)

    def randn(*size: int) -> Tensor:
        return torch.randn(size, generator=random, device="cpu")

    def integers(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    heads, padding = shape.num_v_heads, [0] * 3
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
    projected = randn(len(by_token) + len(padding), shape.ring_channels + heads * shape.head_v_dim).to(dtype)
    weights = [randn(shape.conv_size, shape.conv_channels) / 2, randn(heads) - 2, randn(heads), randn(shape.head_v_dim)]

    def run(device: torch.device, use_triton: bool) -> tuple[Tensor, Tensor]:
        own = torch.empty_strided(storage.shape, pool.stride(), device=device).copy_(storage)
        table, inputs = tables.to(device), projected.to(device, dtype if use_triton else torch.float32)
        rows, positions, chunk_bounds, state_lengths = (part.to(device) for part in step)
        out = gated_delta(
            inputs[:, : -2 * heads],
            inputs[:, -2 * heads :],
            GatedDeltaWeights(*(weight.to(device) for weight in weights)),
            PagedState(own, table[:, 4:].unflatten(1, (4, -1)), table[:, :4]),
            StepIndices(rows, positions, chunk_bounds, state_lengths if shape.max_drafts else None),
            shape,
            eps=1e-6,
            gate_activation="silu",
            max_chunks=len(chunk_sizes),
            commits=commits,
            use_triton=use_triton,
        )
        # Rows of the ring that no later step reads may differ, so only the recurrent states are compared.
        states = own.cpu()[pages].flatten(2)[..., : shape.ring_start]
        return out[: len(by_token)].cpu().float(), states

    pairs = zip(run(pool.device, use_triton=True), run(torch.device("cpu"), use_triton=False), strict=True)
    errors = [((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() for ours, theirs in pairs]
    return torch.stack(errors).max().item()
