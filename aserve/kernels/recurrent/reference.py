"""A step's decodes and chunks in plain torch, for any recurrence."""

from collections.abc import Callable
from itertools import groupby, pairwise

import torch
from torch import Tensor

from aserve.kernels.recurrent.state import LIVE, SOURCE, PagedState, StateShape, StepIndices

Recurrence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From some tokens' inputs after their convolution's history, and a flat state, to their outputs and the new state."""


class _State:
    """A copy of one slot's state."""

    def __init__(self, shape: StateShape, paged: PagedState, row: int, slot: int | None) -> None:
        """A slot of None gives zeros."""
        self._paged, self._row = paged, row
        pages = paged.page_table[row, slot or 0]
        self._pages = paged.storage.new_zeros((len(pages), paged.storage.shape[1]))
        if slot is not None:
            torch.index_select(paged.storage, 0, pages, out=self._pages)
        flat = self._pages.view(-1)
        self.recurrent = flat[: shape.ring_start]
        self.ring = flat[shape.ring_start : shape.state_size].view(shape.ring_size, shape.ring_channels)

    def recall(self, first: int, end: int) -> Tensor:
        """The inputs of these positions. Those before position 0 are zeros."""
        positions = torch.arange(first, end, device=self.ring.device)
        return torch.where(positions[:, None] >= 0, self.ring[positions % len(self.ring)], 0.0)

    def remember(self, first: int, inputs: Tensor) -> None:
        positions = torch.arange(first, first + len(inputs), device=self.ring.device)
        self.ring[positions[-len(self.ring) :] % len(self.ring)] = inputs[-len(self.ring) :]

    def store(self, slot: int) -> None:
        self._paged.storage[self._paged.page_table[self._row, slot]] = self._pages


def walk_step(
    mixed: Tensor,
    inputs: Tensor,
    recur: Recurrence,
    paged: PagedState,
    step: StepIndices,
    shape: StateShape,
    commits: bool,
) -> None:
    """Fills `mixed` with each token's output and saves the states. `inputs` is [tokens, ring_channels]."""
    rows, positions, bounds = step.rows.tolist(), step.positions.tolist(), step.chunk_bounds.tolist()
    history = shape.conv_size - 1

    for row, run in groupby(range(bounds[0]), rows.__getitem__):
        tokens = list(run)
        first, start, state = tokens[0], positions[tokens[0]], _State(shape, paged, row, LIVE.value)
        if not row:
            continue
        covered = start if step.state_lengths is None else int(step.state_lengths[first])
        own, replayed = inputs[first : first + len(tokens)], state.recall(covered - history, start)
        window = torch.cat([replayed, own])
        certain = len(replayed) + 1  # The first token is no draft.
        outputs, recurrent = recur(window[:certain], state.recurrent)
        mixed[first] = outputs[-1]
        mixed[tokens[1:]], _ = recur(window[certain - history :], recurrent)
        state.remember(start, own)
        if commits:
            state.recurrent.copy_(recurrent)
        state.store(LIVE.value)

    for first, end in pairwise(bounds):
        if first == end:
            break
        row, start = rows[first], positions[first]
        slot_positions = paged.slot_positions[row].tolist()
        source = SOURCE.value if slot_positions[SOURCE.value] == start else LIVE.value
        state, done = _State(shape, paged, row, source if start else None), start
        for slot, stop in enumerate([*slot_positions[: LIVE.value], start + end - first]):
            if start < stop <= start + end - first:
                part = slice(first + done - start, first + stop - start)
                window = torch.cat([state.recall(done - history, done), inputs[part]])
                mixed[part], recurrent = recur(window, state.recurrent)
                state.recurrent.copy_(recurrent)
                state.remember(done, inputs[part])
                state.store(slot)
                done = stop
