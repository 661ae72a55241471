from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from aserve.scheduling.sequence import Sequence

MAX_CHUNKS = 64
"""Prompt chunks in one step."""

PENDING = -1
"""Stands for the token that the step before samples, which only the device knows yet. Below it, its drafts."""


class PromptSlice(NamedTuple):
    """Tokens of a step, from `offset` on, whose logits score `targets`."""

    sequence: Sequence
    offset: int
    targets: list[int]


@dataclass(slots=True)
class Step:
    """One step. There are no phases: each request adds `counts[i]` tokens, and a decode is a count of one."""

    decodes: int = 0  # They come first. A request that verifies drafts has one more for each.
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    pages: list[list[int]] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    common_prefixes: list[tuple[int, int, int]] = field(default_factory=list)  # First decode, end, shared tokens.

    admitted: list[Sequence] = field(default_factory=list)
    page_edits: list[int] = field(default_factory=list)  # Flat triples of row, index and page.

    sampled: list[Sequence] = field(default_factory=list)
    sample_counts: list[int] = field(default_factory=list)  # For each of those: one, plus its drafts.
    sample_offsets: list[int] = field(default_factory=list)  # For each sample, the token whose logits it takes.
    scored: list[PromptSlice] = field(default_factory=list)

    drafts: int = 0  # How many to make for each sampled request when the step ends.
    token_after: int = 0  # The next of the prompt, if the last chunk stops short of its end.
