"""A step's inputs as one block of integers, which reaches the device in one copy.

    ... sampling records | logits indices | chunk bounds | tokens | positions | rows | common prefixes | page edits ...
                                          ^ origin

What follows the origin is laid out by the step's padded token count, and what precedes it by its padded sample count.
So the forward graph and the sampling graph each find their inputs at fixed addresses, whichever two are paired.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.attention.base import Batch, Layout
from aserve.engine.plan import Plan
from aserve.kernels import sampling
from aserve.kernels.inputs import begin_step, edit_page_table
from aserve.kernels.launch import cdiv
from aserve.scheduling.step import MAX_CHUNKS, Step

_MAX_EDITS = 4096  # More than these take a copy of their own.

_PENDING = -1
"""Stands for the token that the step before samples, which the device fills in. Its drafts are -2, -3 and so on."""


class PaddedShape(NamedTuple):
    """The sizes that a step is padded to."""

    tokens: int
    max_decodes: int  # In tokens.
    max_chunks: int
    captured: bool


class _Offsets(NamedTuple):
    """From the origin."""

    tokens: int
    positions: int
    rows: int
    common_prefixes: int
    page_edits: int

    @classmethod
    def of(cls, shape: PaddedShape) -> "_Offsets":
        first, stride = _aligned(MAX_CHUNKS + 1), _aligned(shape.tokens)
        prefixes = first + 3 * stride
        return cls(first, first + stride, first + 2 * stride, prefixes, prefixes + 3 * _aligned(shape.max_decodes))


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sends a list or an array without waiting for the steps in flight, as a copy from pageable memory would."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def logits_indices(step: Step) -> list[int]:
    """The step's tokens whose logits are sampled: all of the decodes', and the last of each finished prompt."""
    decode_tokens = sum(step.counts[: step.num_decodes])
    chunk_ends = accumulate(step.counts[step.num_decodes : step.num_sampled])
    return [*range(decode_tokens), *(decode_tokens + end - 1 for end in chunk_ends)]


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return cdiv(count, 4) * 4


class InputBuffers:
    """The block on the device, and the tables that outlive a step."""

    def __init__(self, plan: Plan) -> None:
        limits = plan.limits
        self._origin = _aligned(plan.max_samples) * (sampling.RECORD + 1)
        largest = PaddedShape(plan.max_step_tokens, plan.max_samples, 0, False)
        self.size = self._origin + _Offsets.of(largest).page_edits + 1 + 3 * _MAX_EDITS
        self._block = torch.zeros(self.size, dtype=torch.int32, device=limits.device)
        self.tokens = self._block[self._origin + _Offsets.of(largest).tokens :]  # They begin here in every step.
        rows = limits.max_requests + 1
        columns = max(cdiv(limits.context_length, limits.page_size), plan.kv_layout.state_columns)
        table_shape = (plan.kv_layout.num_groups, rows, _aligned(columns))
        self.page_tables = self._block.new_zeros(table_shape)
        self.host_page_tables = np.zeros(table_shape, np.int32)
        self._all_rows = self.page_tables.flatten(0, 1)  # So that one kernel edits every group's table.
        self.last_tokens = self._block.new_zeros(rows)
        self._records = np.zeros((rows, sampling.RECORD), np.int32)
        self._records[:, sampling.ROW] = np.arange(rows)

    def send(self, step: Step, shape: PaddedShape, padded_samples: int, host: Tensor) -> None:
        """`host` is a block of `size` integers that no step in flight is using."""
        block = host.numpy()
        offsets = _Offsets.of(shape)
        begin = self._write_samples(block[: self._origin], step, padded_samples)
        self._write_tokens(block[self._origin :], step, offsets)
        edits = self._origin + offsets.page_edits
        end = edits + self._write_page_edits(block[edits:], step)
        self._block[begin:end].copy_(host[begin:end], non_blocking=True)

    def batch(self, step: Step, shape: PaddedShape) -> Batch:
        block, offsets = self._block[self._origin :], _Offsets.of(shape)
        common_prefixes = block[offsets.common_prefixes : offsets.page_edits]
        return Batch(
            tokens=block[offsets.tokens :][: shape.tokens],
            positions=block[offsets.positions :][: shape.tokens],
            rows=block[offsets.rows :][: shape.tokens],
            page_tables=self.page_tables,
            chunk_bounds=block[: MAX_CHUNKS + 1],
            common_prefixes=common_prefixes.view(3, len(common_prefixes) // 3),
            max_decodes=shape.max_decodes,
            max_chunks=shape.max_chunks,
            captured=shape.captured,
            layout=self.layout(step),
        )

    def layout(self, step: Step) -> Layout:
        return Layout(step.num_decodes, step.rows, step.starts, step.counts, self.host_page_tables, bool(step.images))

    def begin(self, batch: Batch, shape: PaddedShape) -> None:
        """The device's part: it edits the page tables, and fills in the pending tokens."""
        edits = self._block[self._origin + _Offsets.of(shape).page_edits :]
        begin_step(batch.tokens, batch.rows, self.last_tokens, self._all_rows, edits)

    def samples(self, count: int) -> tuple[Tensor, Tensor]:
        """For each sample, the index of its token in the step, and its sampling record."""
        return self._sample_views(self._block[: self._origin], count)

    @staticmethod
    def _sample_views(block: Any, count: int) -> tuple[Any, Any]:
        indices = len(block) - _aligned(count)
        records = indices - count * sampling.RECORD
        return block[indices : indices + count], block[records:indices].reshape(count, sampling.RECORD)

    def _write_samples(self, block: NDArray[np.int32], step: Step, padded: int) -> int:
        """Returns where in the block they begin."""
        for init in step.admitted:
            settings = sampling.encode_settings(init.temperature, init.top_k, init.top_p, init.min_p, init.seed)
            self._records[init.row, sampling.SETTINGS :] = settings
        indices, records = self._sample_views(block, padded)
        begin = len(block) - _aligned(padded) - records.size
        block[begin:] = 0
        wanted, sampled = logits_indices(step), step.num_sampled
        indices[: len(wanted)] = wanted
        own = self._records[step.rows[:sampled]]
        own[:, sampling.POSITION] = [step.starts[entry] + step.counts[entry] for entry in range(sampled)]
        records[: len(wanted)] = own if sampled == len(wanted) else own.repeat(step.sample_counts, axis=0)
        return begin

    def _write_tokens(self, block: NDArray[np.int32], step: Step, offsets: _Offsets) -> None:
        block[: offsets.page_edits] = 0
        tokens, positions, rows = block[offsets.tokens :], block[offsets.positions :], block[offsets.rows :]
        decodes = step.num_decodes
        counts = step.counts[:decodes]
        offset = sum(counts)
        if not step.rows[0]:  # The decodes of a dummy run are all padding.
            pass
        elif offset == decodes:
            tokens[:offset], positions[:offset], rows[:offset] = _PENDING, step.starts[:decodes], step.rows[:decodes]
        else:  # With drafts, the device also fills in the positions.
            tokens[:offset] = [_PENDING - depth for count in counts for depth in range(count)]
            rows[:offset] = np.repeat(step.rows[:decodes], counts)

        prompt_tokens = np.frombuffer(step.prompt_tokens, np.int32)
        tokens[offset : offset + len(prompt_tokens)] = prompt_tokens
        for chunk, entry in enumerate(range(decodes, len(step.rows))):
            start, count = step.starts[entry], step.counts[entry]
            block[chunk] = offset
            positions[offset : offset + count] = np.arange(start, start + count)
            rows[offset : offset + count] = step.rows[entry]
            offset += count
        block[step.num_chunks : MAX_CHUNKS + 1] = offset

        for first, end, length in step.common_prefixes:
            common_prefixes = block[offsets.common_prefixes : offsets.page_edits].reshape(3, -1)
            common_prefixes[:, first:end] = [[length], [first], [end]]

    def _write_page_edits(self, block: NDArray[np.int32], step: Step) -> int:
        """Writes their count and then their triples, and returns how many integers that took."""
        block[0] = 0
        if not any(step.page_edits):
            return 1
        by_group = [np.array(edits, np.int32).reshape(-1, 3) for edits in step.page_edits]
        for group, triples in enumerate(by_group):
            self.host_page_tables[group, triples[:, 0], triples[:, 1]] = triples[:, 2]
            triples[:, 0] += group * self.page_tables.shape[1]
        edits = np.concatenate(by_group)
        if len(edits) > _MAX_EDITS:
            edit_page_table(self._all_rows, upload(edits.ravel(), torch.int32, self._all_rows.device))
            return 1
        block[0], block[1 : 1 + edits.size] = len(edits), edits.ravel()
        return 1 + edits.size
