"""Sets up the device's penalty state for requests as they get their rows."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.kernels.launch import cdiv
from aserve.kernels.penalties import LARGEST_LOGIT, PenaltyState
from aserve.scheduling.step import Penalties, RowInit

_NO_STATE = Penalties(repetition=0.0)


class PenaltyTables:
    def __init__(self, num_rows: int, vocab_size: int, device: torch.device) -> None:
        bitmask_shape = (num_rows, cdiv(vocab_size, 8))
        self.state = PenaltyState(
            offsets=torch.empty((num_rows, vocab_size), dtype=torch.float32, device=device),
            seen=torch.empty(bitmask_shape, dtype=torch.uint8, device=device),
            stops=torch.empty(bitmask_shape, dtype=torch.uint8, device=device),
            penalties=torch.zeros((num_rows, 3), dtype=torch.float32, device=device),
            min_lengths=torch.zeros(num_rows, dtype=torch.int32, device=device),
        )
        self.rows: set[int] = set()  # Those that have state.

    def admit(self, admitted: list[RowInit]) -> None:
        changed = {new.row: new.penalties or _NO_STATE for new in admitted if new.penalties or new.row in self.rows}
        if not changed:
            return
        state, device = self.state, self.state.offsets.device
        self.rows = (self.rows - changed.keys()) | {new.row for new in admitted if new.penalties}
        rows = upload(list(changed), torch.int64, device)
        settings = [
            (own.repetition and max(own.repetition, 1 / LARGEST_LOGIT.value), own.presence, own.frequency)
            for own in changed.values()
        ]
        state.penalties[rows] = upload(settings, torch.float32, device)
        state.min_lengths[rows] = upload([own.min_length for own in changed.values()], torch.int32, device)
        _write_rows(state.offsets, rows, [_offsets(own) for own in changed.values()])
        _write_rows(state.seen, rows, [_bitmask_bytes(own.output) for own in changed.values()])
        _write_rows(state.stops, rows, [_bitmask_bytes(own.stop_token_ids) for own in changed.values()])


def _offsets(penalties: Penalties) -> dict[int, float]:
    largest = LARGEST_LOGIT.value
    offsets = {token: min(max(bias, -largest), largest) for token, bias in penalties.logit_bias}
    for token, count in Counter(penalties.output).items():
        offsets[token] = offsets.get(token, 0.0) - penalties.presence - penalties.frequency * count
    return offsets


def _bitmask_bytes(tokens: Iterable[int]) -> dict[int, float]:
    """Those that are not zero, by index."""
    by_index: dict[int, float] = {}
    for token in set(tokens):
        by_index[token // 8] = by_index.get(token // 8, 0) + (1 << token % 8)
    return by_index


def _write_rows(table: Tensor, rows: Tensor, entries_by_row: list[dict[int, float]]) -> None:
    """The rows become zero but for their entries."""
    table.index_fill_(0, rows, 0)
    if any(entries_by_row):
        owners = np.repeat(np.arange(len(rows)), [len(entries) for entries in entries_by_row])
        columns = [column for entries in entries_by_row for column in entries]
        values = [value for entries in entries_by_row for value in entries.values()]
        owner, column = upload(np.stack([owners, columns]), torch.int64, table.device)
        table[rows[owner], column] = upload(values, table.dtype, table.device)
