"""The cache group of layers that attend to the whole context."""

from dataclasses import dataclass
from itertools import chain

from aserve.scheduling.cache.keys import PageKey, page_keys
from aserve.scheduling.cache.pages import PagePool
from aserve.scheduling.sequence import Sequence


@dataclass(slots=True)
class Row:
    """One running request's part of a group."""

    pages: list[int]
    num_published: int  # The first so many pages have been offered to the prefix cache.
    num_trimmed: int = 0  # The first so many are `NO_PAGE`.
    num_offered: int = 0  # Beyond `num_published` if one of these pages was found to be cached already.


class FullGroup:
    """Whoever holds a cached page holds all the pages before it, and releases the last first.

    So eviction shortens a cached prefix from its end, and never leaves pages that no hit could reach.
    """

    def __init__(self, index: int, pool: PagePool, page_size: int, capacity: int) -> None:
        self.num_held = 0
        self.max_held = capacity
        self._index = index
        self._pool = pool
        self._page_size = page_size
        self._rows: dict[int, Row] = {}
        self._edits: dict[int, list[int]] = {}  # By row, so that those of a retracted request can be dropped.

    def longest_hit(self, keys: list[PageKey], limit: int) -> int:
        count = limit // self._page_size
        misses = (page for page in range(count) if not self._pool.find(self._index, keys[page]))
        return next(misses, count) * self._page_size

    def pages_to_admit(self, keys: list[PageKey], hit: int, end: int, headroom: int) -> int:
        return self._count_idle(self._hit_pages(keys, hit)) + self._pages_until(end) - hit // self._page_size + headroom

    def attach(self, sequence: Sequence, keys: list[PageKey], hit: int) -> None:
        pages = self._hit_pages(keys, hit)
        self.num_held += self._pool.hold(filter(None, pages))
        self._rows[sequence.row] = Row(pages, len(pages), num_trimmed=pages.count(0))
        self._record_edits(sequence, range(len(pages)))

    def pages_to_allocate(self, sequence: Sequence, end: int) -> int:
        """A whole prompt's pages are taken with its first chunk, so that its later chunks never wait for memory."""
        end = max(end, min(len(sequence.tokens), sequence.max_length - 1))
        return max(self._pages_until(end) - len(self._rows[sequence.row].pages), 0)

    def allocate(self, sequence: Sequence, end: int) -> None:
        pages, count = self._rows[sequence.row].pages, self.pages_to_allocate(sequence, end)
        pages += [self._pool.allocate() for _ in range(count)]
        self.num_held += count
        self._record_edits(sequence, range(len(pages) - count, len(pages)))

    def publish(self, sequence: Sequence, upto: int) -> None:
        """It stops at a page whose equal is cached already. The step has yet to write it, so `trim` does the rest."""
        row, count = self._rows[sequence.row], upto // self._page_size
        row.num_offered = count
        keys = page_keys(sequence, count, self._page_size)
        for index in range(row.num_published, count):
            if self._pool.publish(self._index, keys[index], row.pages[index]) != row.pages[index]:
                return
            row.num_published = index + 1

    def trim(self, sequence: Sequence, committed: int) -> None:
        row = self._rows[sequence.row]
        if row.num_published < row.num_offered and sequence.may_publish:
            unpublished = range(row.num_published, row.num_offered)
            self._publish_or_trade(sequence, row, row.num_offered)
            self._record_edits(sequence, unpublished)

    def free(self, sequence: Sequence) -> None:
        row = self._drop_row(sequence)
        if sequence.may_publish:
            self._publish_or_trade(sequence, row, sequence.num_committed // self._page_size)
        self.num_held -= self._pool.release(reversed(row.pages))

    def pages_of(self, sequence: Sequence) -> list[int]:
        return self._rows[sequence.row].pages

    def take_page_edits(self) -> list[int]:
        edits = list(chain.from_iterable(self._edits.values()))
        self._edits.clear()
        return edits

    def _publish_or_trade(self, sequence: Sequence, row: Row, count: int) -> None:
        """Leaves the row's first `count` pages cached: a page whose equal was there first is traded for that one."""
        pool, keys = self._pool, page_keys(sequence, count, self._page_size)
        for index in range(row.num_published, count):
            cached = pool.publish(self._index, keys[index], row.pages[index])
            if cached != row.pages[index]:
                self.num_held += pool.hold([cached]) - pool.release([row.pages[index]])
                row.pages[index] = cached
            row.num_published = index + 1

    def _hit_pages(self, keys: list[PageKey], hit: int) -> list[int]:
        return [self._pool.find(self._index, key) for key in keys[: hit // self._page_size]]

    def _count_idle(self, pages: list[int]) -> int:
        return sum(not self._pool.holders[page] for page in pages if page)

    def _pages_until(self, end: int) -> int:
        return -(-end // self._page_size)

    def _record_edits(self, sequence: Sequence, indices: range) -> None:
        pages, edits = self._rows[sequence.row].pages, self._edits.setdefault(sequence.row, [])
        for index in indices:
            edits += (sequence.row, index, pages[index])

    def _drop_row(self, sequence: Sequence) -> Row:
        self._edits.pop(sequence.row, None)
        return self._rows.pop(sequence.row)
