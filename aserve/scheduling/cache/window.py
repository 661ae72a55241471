"""The cache group of sliding-window layers, which gives back the pages that its window has passed."""

from aserve.scheduling.cache.full import FullGroup, Row
from aserve.scheduling.cache.keys import PageKey, page_keys
from aserve.scheduling.cache.pages import NO_PAGE, PagePool
from aserve.scheduling.sequence import Sequence

_REUSE_MARGIN = 128  # A chat's next turn may leave the last prompt this far before its end, at the generation prompt.


class WindowGroup(FullGroup):
    """A hit needs only the window of pages before it.

    Passed pages stay in the prefix cache. A long prompt passes so many that they would push out everything else, so
    they are evicted first, unless they lie in the window before one of the sequence's `reuse_points`.
    """

    def __init__(self, index: int, pool: PagePool, page_size: int, capacity: int, window: int, max_pages: int) -> None:
        """`max_pages` is the most that one request holds at a time."""
        super().__init__(index, pool, page_size, capacity)
        self._window = window
        self._max_pages = max_pages

    def longest_hit(self, keys: list[PageKey], limit: int) -> int:
        hit = limit // self._page_size * self._page_size
        for index in reversed(range(hit // self._page_size)):
            if index < self._first_needed(hit):
                break
            if not self._pool.find(self._index, keys[index]):
                hit = index * self._page_size
        return hit

    def pages_to_admit(self, keys: list[PageKey], hit: int, end: int, headroom: int) -> int:
        return min(super().pages_to_admit(keys, hit, end, 0), self._max_pages) + headroom

    def pages_to_allocate(self, sequence: Sequence, end: int) -> int:
        return max(self._pages_until(end) - len(self._rows[sequence.row].pages), 0)

    def publish(self, sequence: Sequence, upto: int) -> None:
        row, count = self._rows[sequence.row], upto // self._page_size
        self._publish_pages(sequence, row, range(max(row.num_published, row.num_trimmed), count))
        row.num_published = count

    def trim(self, sequence: Sequence, committed: int) -> None:
        row = self._rows[sequence.row]
        passed = range(row.num_trimmed, self._first_needed(committed))
        if not passed:
            return
        self._publish_pages(sequence, row, passed)
        likely_reused = [self._pages_before(point) for point in sequence.reuse_points]
        for index in passed:
            evict_first = not any(index in pages for pages in likely_reused)
            self.num_held -= self._pool.release([row.pages[index]], evict_first)
            row.pages[index] = NO_PAGE
        row.num_trimmed = passed.stop
        self._record_edits(sequence, passed)

    def free(self, sequence: Sequence) -> None:
        row, committed = self._drop_row(sequence), sequence.num_committed
        self._publish_pages(sequence, row, range(row.num_trimmed, committed // self._page_size))
        self.num_held -= self._pool.release(reversed(row.pages[row.num_trimmed :]))
        # These windows went idle long ago, but the other groups' pages are of no use without them.
        for point in (committed, *sequence.reuse_points):
            pages = self._pages_before(point)
            for key in reversed(sequence.page_keys[pages.start : pages.stop]):
                self._pool.touch(self._pool.find(self._index, key))

    def _hit_pages(self, keys: list[PageKey], hit: int) -> list[int]:
        first = self._first_needed(hit)
        return [NO_PAGE] * first + [self._pool.find(self._index, key) for key in keys[first : hit // self._page_size]]

    def _publish_pages(self, sequence: Sequence, row: Row, indices: range) -> None:
        if sequence.may_publish:
            keys = page_keys(sequence, indices.stop, self._page_size)
            for index in indices:
                self._pool.publish(self._index, keys[index], row.pages[index])

    def _first_needed(self, position: int) -> int:
        """The first page in the window of any query in the page of `position`."""
        return max(position // self._page_size * self._page_size - self._window, 0) // self._page_size

    def _pages_before(self, point: int) -> range:
        """Those that a hit at `point`, or a little before it, needs."""
        return range(self._first_needed(max(point - _REUSE_MARGIN, 0)), point // self._page_size)
