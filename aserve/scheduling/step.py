from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from aserve.scheduling.sequence import Sequence

MAX_CHUNKS = 64
"""Prompt chunks in one step."""

PENDING = -1
"""Stands for the token that the step before samples, which only the device knows yet."""


class PromptSlice(NamedTuple):
    """Tokens of a step, from `offset` on, whose logits score `targets`."""

    sequence: Sequence
    offset: int
    targets: list[int]


@dataclass(slots=True)
class StepPlan:
    """One step. There are no phases: each request adds `counts[i]` tokens, and a decode is a count of one."""

    decodes: int = 0  # They come first.
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    pages: list[list[int]] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    sharing: list[tuple[int, int, int]] = field(default_factory=list)  # First decode, end, shared tokens.

    admitted: list[Sequence] = field(default_factory=list)
    page_edits: list[int] = field(default_factory=list)  # Flat triples of row, index and page.

    sampled: list[Sequence] = field(default_factory=list)
    sample_offsets: list[int] = field(default_factory=list)  # The token of the step whose logits each one samples.
    scored: list[PromptSlice] = field(default_factory=list)
