"""A step's plan as a block of integers, from rank 0 to the followers."""

from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aserve.engine.distributed.collectives import Collectives
from aserve.engine.in_flight import InFlightStep
from aserve.engine.logits_processors import samples_late
from aserve.engine.runner import ModelRunner
from aserve.messages import Request, SamplingParams
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import PromptSlice, Step

_FIRST_PART = 2048  # Integers. Receivers must know a size beforehand, so longer blocks take a second broadcast.
_ADMISSION = np.dtype(
    [
        *[(name, "<i4") for name in ("row", "samples_late", "has_seed", "top_k")],
        *[(name, "<f8") for name in ("temperature", "top_p", "min_p")],
        ("seed", "<u8"),
    ]
)


def encode(step: Step) -> NDArray[np.int32]:
    """Lists of integers, each after its length. The first integer is the length of the block."""
    lists: list[Any] = [
        (step.decodes, step.drafts, step.token_after),
        *(step.rows, step.starts, step.counts, step.tokens, list(chain(*step.common_prefixes))),
        np.array(list(map(_admission, step.admitted)), _ADMISSION).view(np.int32).tolist(),
        step.page_edits,
        [sequence.row for sequence in step.sampled],
        [sequence.computed for sequence in step.sampled],
        *(step.sample_counts, step.sample_offsets),
        [number for prompt in step.scored for number in (prompt.sequence.row, prompt.offset, len(prompt.targets))],
    ]
    block = array("i", [0])
    for numbers in lists:
        block.append(len(numbers))
        block.extend(numbers)
    block[0] = len(block)
    block.frombytes(bytes(block.itemsize * max(_FIRST_PART - len(block), 0)))
    return np.frombuffer(block, np.int32)


def _admission(sequence: Sequence) -> tuple[float, ...]:
    request, chosen, seed = sequence.request, sequence.request.sampling, sequence.seed
    flags = (sequence.row, samples_late(request), seed is not None, chosen.top_k)
    return (*flags, chosen.temperature, chosen.top_p, chosen.min_p, (seed or 0) % (1 << 64))


class StandIns:
    """A follower's sequences, by row. They have what the runner reads, and none of a request's text."""

    def __init__(self) -> None:
        self._by_row: dict[int, Sequence] = {}

    def decode(self, block: NDArray[np.int32]) -> Step:
        scalars, rows, starts, counts, tokens, common_prefixes, admissions, edits, *rest = _lists(block)
        sampled, computed, sample_counts, sample_offsets, scored = rest
        admitted = [self._admit(*fields) for fields in np.array(admissions, np.int32).view(_ADMISSION).tolist()]
        for row, index, page in _triples(edits):
            self._by_row[row].pages[index : index + 1] = [page]
        for row, count in zip(sampled, computed, strict=True):
            self._by_row[row].computed = count
        return Step(
            decodes=scalars[0],
            drafts=scalars[1],
            token_after=scalars[2],
            rows=rows,
            starts=starts,
            counts=counts,
            pages=[self._by_row[row].pages for row in rows],
            tokens=array("i", tokens),
            common_prefixes=_triples(common_prefixes),
            admitted=admitted,
            page_edits=edits,
            sampled=[self._by_row[row] for row in sampled],
            sample_counts=sample_counts,
            sample_offsets=sample_offsets,
            scored=[PromptSlice(self._by_row[row], offset, [0] * count) for row, offset, count in _triples(scored)],
        )

    def _admit(
        self, row: int, late: int, has_seed: int, top_k: int, temperature: float, top_p: float, min_p: float, seed: int
    ) -> Sequence:
        """Ranks draw the same seeds for requests that have none, since they admit them in the same order."""
        # A minimum length without stop tokens changes no logit, but makes the runner sample late, as rank 0's does.
        chosen = SamplingParams(1, late, temperature, top_k, top_p, min_p, seed if has_seed else None)
        sequence = self._by_row[row] = Sequence(Request(row, [0], chosen))
        sequence.row = row
        return sequence


def _lists(block: NDArray[np.int32]) -> Iterator[list[int]]:
    end = 1
    while end < block[0]:
        begin, end = end + 1, end + 1 + int(block[end])
        yield block[begin:end].tolist()


def _triples(numbers: list[int]) -> list[tuple[int, int, int]]:
    return list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))


def receive(control: Collectives) -> NDArray[np.int32]:
    """Sleeps until rank 0 has a step."""
    block = torch.empty(_FIRST_PART, dtype=torch.int32)
    control.broadcast(block)
    if (more := int(block[0]) - _FIRST_PART) > 0:
        block = torch.cat([block, block.new_empty(more)])
        control.broadcast(block[_FIRST_PART:])
    return block.numpy()


class Announcer:
    """Rank 0's runner: it sends each step on its way, and then launches its own share."""

    def __init__(self, runner: ModelRunner, control: Collectives) -> None:
        self._runner = runner
        self._control = control
        self._sending: list[Any] = []

    def launch(self, step: Step) -> InFlightStep:
        block = torch.from_numpy(encode(step))
        for work in self._sending:
            work.wait()
        parts = [part for part in (block[:_FIRST_PART], block[_FIRST_PART:]) if len(part)]
        self._sending = [self._control.start_broadcast(part) for part in parts]
        return self._runner.launch(step)

    def sample_late(self, flight: InFlightStep) -> None:
        self._runner.sample_late(flight)


def follow_steps(runner: ModelRunner, control: Collectives) -> None:
    """Runs what rank 0 broadcasts, until a collective fails."""
    sequences = StandIns()
    previous: InFlightStep | None = None
    while True:
        flight = runner.launch(sequences.decode(receive(control)))
        if flight.logits is not None:
            runner.sample_late(flight)
        if previous:
            previous.lane.wait()  # The next step takes its lane.
        previous = flight
