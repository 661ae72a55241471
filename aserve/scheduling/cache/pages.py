"""Who holds each page of the KV pool."""

from collections import OrderedDict
from collections.abc import Sequence

from aserve.scheduling.cache.radix import RadixTree


class PagePool:
    """Pages are numbered from 1. Each is free, held by requests, or idle: held by none but kept in the tree.

    Whoever holds a page holds its ancestors too and lets go of the deepest first, so the page that has been idle
    longest is always a leaf.
    """

    def __init__(self, size: int, tree: RadixTree) -> None:
        self.size = size
        self.holders = [0] * (size + 1)
        self._tree = tree
        self._free = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(not self.holders[page] for page in pages)

    def allocate(self) -> int:
        if not self._free:
            self._evict_oldest()
        page = self._free.pop()
        self.holders[page] = 1
        return page

    def hold(self, cached_pages: Sequence[int]) -> None:
        for page in cached_pages:
            self.holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self._tree:
                self._idle[page] = None
            else:
                self._free.append(page)

    def evict_idle(self) -> None:
        while self._idle:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        self._tree.remove(page)
        self._free.append(page)
