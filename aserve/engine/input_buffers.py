"""A step's inputs as one block of integers, which reaches the device in one copy.

    ... sampling records | sample offsets | chunk bounds | tokens | positions | rows | sharing | page edits ...
                                          ^ origin

What follows the origin is laid out by the step's padded token count, and what precedes it by its padded sample count.
So the forward graph and the sampling graph each find their inputs at fixed addresses, whichever two are paired.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.attention.base import Batch
from aserve.engine.plan import Plan
from aserve.kernels import sampling
from aserve.kernels.inputs import begin_step, edit_page_table
from aserve.scheduling.step import MAX_CHUNKS, Step

_MAX_EDITS = 3 * 4096  # More than these take a copy of their own.


class PaddedShape(NamedTuple):
    """The sizes that a step is padded to."""

    tokens: int
    max_decodes: int
    max_chunks: int
    captured: bool


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sends a list or an array without waiting for the steps in flight, as a copy from ordinary memory would."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-count // 4) * 4


class InputBuffers:
    """The block on the device, and the tables that outlive a step."""

    def __init__(self, plan: Plan) -> None:
        limits = plan.limits
        self._origin = _aligned(plan.max_samples) * (sampling.RECORD + 1)
        self.size = self._origin + self._offsets(PaddedShape(plan.max_step_tokens, plan.max_samples, 0, False))[-1] + 1
        self.size += _MAX_EDITS
        self._block = torch.zeros(self.size, dtype=torch.int32, device=limits.device)
        rows = limits.max_requests + 1
        self.page_table = self._block.new_zeros((rows, -(-limits.context_length // limits.page_size)))
        self.last_tokens = self._block.new_zeros(rows)
        self._records = np.zeros((rows, sampling.RECORD), np.int32)
        self._records[:, sampling.ROW] = np.arange(rows)
        self._seeds = np.random.default_rng(plan.seed)

    def send(self, step: Step, shape: PaddedShape, samples: int, host: Tensor) -> None:
        """`host` is a block of `size` integers that no step in flight is using."""
        block = host.numpy()
        begin = self._write_samples(block[: self._origin], step, samples)
        end = self._origin + self._write_forward(block[self._origin :], step, shape)
        self._block[begin:end].copy_(host[begin:end], non_blocking=True)

    def batch(self, step: Step, shape: PaddedShape) -> Batch:
        block = self._block[self._origin :]
        tokens, positions, rows, common_prefixes, edits = self._offsets(shape)
        return Batch(
            tokens=block[tokens : tokens + shape.tokens],
            positions=block[positions : positions + shape.tokens],
            rows=block[rows : rows + shape.tokens],
            page_table=self.page_table,
            chunk_bounds=block[: MAX_CHUNKS + 1],
            common_prefixes=block[common_prefixes:edits].view(3, (edits - common_prefixes) // 3),
            max_decodes=shape.max_decodes,
            max_chunks=shape.max_chunks,
            captured=shape.captured,
            layout=step,
        )

    def begin(self, batch: Batch, shape: PaddedShape) -> None:
        edits = self._block[self._origin + self._offsets(shape)[-1] :]
        begin_step(batch.tokens, batch.rows, self.last_tokens, self.page_table, edits)

    def samples(self, count: int) -> tuple[Tensor, Tensor]:
        """Each sample's token offset, and its record."""
        return self._sample_views(self._block[: self._origin], count)

    @staticmethod
    def _sample_views(block: Any, count: int) -> tuple[Any, Any]:
        offsets = len(block) - _aligned(count)
        records = offsets - count * sampling.RECORD
        return block[offsets : offsets + count], block[records:offsets].reshape(count, sampling.RECORD)

    @staticmethod
    def _offsets(shape: PaddedShape) -> tuple[int, int, int, int, int]:
        """Of tokens, positions, rows, sharing and edits."""
        first, stride = _aligned(MAX_CHUNKS + 1), _aligned(shape.tokens)
        common_prefixes = first + 3 * stride
        return (
            first,
            first + stride,
            first + 2 * stride,
            common_prefixes,
            common_prefixes + 3 * _aligned(shape.max_decodes),
        )

    def _write_samples(self, block: NDArray[np.int32], step: Step, padded: int) -> int:
        for sequence in step.admitted:
            chosen = sequence.request.sampling
            if sequence.seed is None:
                sequence.seed = int(self._seeds.integers(1 << 63))
            self._records[sequence.row, sampling.SETTINGS :] = sampling.encode_settings(
                chosen.temperature, chosen.top_k, chosen.top_p, chosen.min_p, sequence.seed
            )
        offsets, records = self._sample_views(block, padded)
        begin = len(block) - _aligned(padded) - records.size
        block[begin:] = 0
        count = len(step.sample_offsets)
        offsets[:count] = step.sample_offsets
        own = self._records[[sequence.row for sequence in step.sampled]]
        own[:, sampling.POSITION] = [sequence.computed for sequence in step.sampled]
        records[:count] = own if len(own) == count else own.repeat(step.sample_counts, axis=0)
        return begin

    def _write_forward(self, block: NDArray[np.int32], step: Step, shape: PaddedShape) -> int:
        tokens, positions, rows, common_prefixes, edits = self._offsets(shape)
        block[: edits + 1] = 0
        block[tokens : tokens + len(step.tokens)] = step.tokens
        offset = decodes = step.decodes
        block[positions : positions + decodes] = step.starts[:decodes]
        block[rows : rows + decodes] = step.rows[:decodes]
        for chunk, index in enumerate(range(decodes, len(step.rows))):
            start, count = step.starts[index], step.counts[index]
            block[chunk] = offset
            block[positions + offset : positions + offset + count] = np.arange(start, start + count)
            block[rows + offset : rows + offset + count] = step.rows[index]
            offset += count
        block[len(step.rows) - decodes : MAX_CHUNKS + 1] = offset
        for first, end, shared in step.common_prefixes:
            block[common_prefixes:edits].reshape(3, -1)[:, first:end] = [[shared], [first], [end]]

        if len(step.page_edits) > _MAX_EDITS:
            edit_page_table(self.page_table, upload(step.page_edits, torch.int32, self.page_table.device))
            return edits + 1
        block[edits] = len(step.page_edits) // 3
        block[edits + 1 : edits + 1 + len(step.page_edits)] = step.page_edits
        return edits + 1 + len(step.page_edits)
