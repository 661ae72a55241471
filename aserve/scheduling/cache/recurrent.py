"""The cache group of recurrent layers, whose state has a fixed size and is valid at exactly one position."""

import math
from dataclasses import dataclass, field
from itertools import chain

from aserve.scheduling.cache.keys import PageKey, page_keys
from aserve.scheduling.cache.pages import PagePool
from aserve.scheduling.sequence import Sequence

NUM_SLOTS = 4
"""A row of the page table holds each slot's position, and then each slot's pages."""
_LIVE, _SOURCE = 2, 3  # The slots before them receive snapshots.

SNAPSHOT_ALIGNMENT = 64  # The chunked kernel has a state only between its blocks.
_PROMPT_MARGIN = 32  # A chat's next turn may leave the last prompt this far before its end, at the generation prompt.
_MIN_FORK_GAIN = 128  # Tokens that a snapshot at a fork must save.


@dataclass(slots=True)
class _Row:
    source: list[int]  # The snapshot that it starts from, held until its first chunk has been scheduled.
    wanted: list[tuple[int, int]]  # The slot and the position of each snapshot that it has yet to take.
    live: list[int] = field(default_factory=list)
    taken: list[tuple[int, list[int]]] = field(default_factory=list)  # Position and pages, of the last chunk's.


class RecurrentGroup:
    """A state takes `state_pages` pages of the pool, so states and KV share the memory however the load divides it.

    A request updates its live state in place, and that is never shared: with overlap it may be a step ahead of the
    request's tokens. Hits start from snapshots, which a chunk writes as it passes a fork or nears the prompt's end.
    """

    def __init__(self, index: int, pool: PagePool, page_size: int, state_pages: int) -> None:
        self.num_held = 0
        self.max_held = pool.size
        self._index = index
        self._pool = pool
        self._page_size = page_size
        self._state_pages = state_pages
        self._alignment = math.lcm(SNAPSHOT_ALIGNMENT, page_size)
        self._rows: dict[int, _Row] = {}
        self._edits: dict[int, dict[int, int]] = {}  # By row and column.

    def longest_hit(self, keys: list[PageKey], limit: int) -> int:
        positions = range(self._aligned(limit), 0, -self._alignment)
        return next((position for position in positions if self._find(keys, position)), 0)

    def pages_to_admit(self, keys: list[PageKey], hit: int, end: int, headroom: int) -> int:
        return self._state_pages + sum(not self._pool.holders[page] for page in self._find(keys, hit))

    def attach(self, sequence: Sequence, keys: list[PageKey], hit: int) -> None:
        _, fork, prompt_length = sequence.reuse_points
        near_end = self._aligned(prompt_length - _PROMPT_MARGIN)
        fork = self._aligned(fork)
        worthwhile = {near_end, fork} if fork >= hit + _MIN_FORK_GAIN else {near_end}
        positions = sorted(position for position in worthwhile if position > hit and sequence.may_publish)
        row = self._rows[sequence.row] = _Row(self._find(keys, hit), list(enumerate(positions)))
        self.num_held += self._pool.hold(row.source)
        for slot in range(_LIVE):
            self._fill_slot(sequence, slot, 0, [])
        self._fill_slot(sequence, _SOURCE, hit, row.source)

    def pages_to_allocate(self, sequence: Sequence, end: int) -> int:
        return 0 if self._rows[sequence.row].live else self._state_pages

    def allocate(self, sequence: Sequence, end: int) -> None:
        row = self._rows[sequence.row]
        if not row.live:
            row.live = self._allocate_state()
            self._fill_slot(sequence, _LIVE, 0, row.live)

    def publish(self, sequence: Sequence, upto: int) -> None:
        """Has the chunk that was just scheduled take its snapshots, if there is room.

        Unlike KV, they enter the prefix cache only before the next step, since a step's chunks run side by side.
        """
        row = self._rows[sequence.row]
        while row.wanted and row.wanted[0][1] <= upto:
            slot, position = row.wanted.pop(0)
            keys = page_keys(sequence, position // self._page_size, self._page_size)
            if self._pool.available >= self._state_pages and not self._find(keys, position):
                row.taken.append((position, pages := self._allocate_state()))
                self._fill_slot(sequence, slot, position, pages)

    def trim(self, sequence: Sequence, committed: int) -> None:
        row = self._rows[sequence.row]
        for position, pages in row.taken if sequence.may_publish else ():
            for key, page in zip(self._state_keys(sequence.page_keys, position), pages, strict=True):
                self._pool.publish(self._index, key, page)
        self.num_held -= self._pool.release(chain(row.source, *(pages for _, pages in row.taken)))
        row.source, row.taken = [], []

    def free(self, sequence: Sequence) -> None:
        self.trim(sequence, sequence.num_committed)
        self._edits.pop(sequence.row, None)
        self.num_held -= self._pool.release(self._rows.pop(sequence.row).live)
        # These snapshots went idle long ago, but the other groups' pages are of no use without them.
        for point in sequence.reuse_points:
            limit = min(point, len(sequence.page_keys) * self._page_size)
            for position in (self._aligned(limit), self._aligned(limit - _PROMPT_MARGIN)):
                for page in self._find(sequence.page_keys, position):
                    self._pool.touch(page)

    def pages_of(self, sequence: Sequence) -> list[int]:
        row = self._rows[sequence.row]
        return [*row.live, *row.source, *chain.from_iterable(pages for _, pages in row.taken)]

    def take_page_edits(self) -> list[int]:
        edits = [
            value for row, own in self._edits.items() for column, page in own.items() for value in (row, column, page)
        ]
        self._edits.clear()
        return edits

    def _find(self, keys: list[PageKey], position: int) -> list[int]:
        """The pages of the snapshot at `position`, or none if any has been evicted."""
        if position <= 0 or not self._pool.find(self._index, keys[position // self._page_size - 1] + bytes(4)):
            return []
        pages = [self._pool.find(self._index, key) for key in self._state_keys(keys, position)]
        return pages if all(pages) else []

    def _state_keys(self, keys: list[PageKey], position: int) -> list[PageKey]:
        return [keys[position // self._page_size - 1] + part.to_bytes(4) for part in range(self._state_pages)]

    def _allocate_state(self) -> list[int]:
        self.num_held += self._state_pages
        return [self._pool.allocate() for _ in range(self._state_pages)]

    def _fill_slot(self, sequence: Sequence, slot: int, position: int, pages: list[int]) -> None:
        edits = self._edits.setdefault(sequence.row, {})
        edits[slot] = position
        edits.update(enumerate(pages, NUM_SLOTS + slot * self._state_pages))

    def _aligned(self, position: int) -> int:
        return position // self._alignment * self._alignment
