"""Who holds each page of the KV pool, and which pages the prefix cache can find."""

from collections import OrderedDict
from collections.abc import Iterable

from aserve.scheduling.cache.keys import PageKey

NO_PAGE = 0
"""The scratch page. No request holds it, padding writes to it, and it fills the gaps in a page table."""


class PagePool:
    """Pages are numbered from 1, and any cache group may take any of them.

    Each is free, held by requests, or idle: held by none, but kept in the prefix cache until its memory is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * (size + 1)
        self._free = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # The first is evicted first.
        self._cached: dict[tuple[int, PageKey], int] = {}  # By cache group and key.
        self._keys: dict[int, tuple[int, PageKey]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if not self._free:
            self._evict_one()
        page = self._free.pop()
        self.holders[page] = 1
        return page

    def hold(self, cached_pages: Iterable[int]) -> int:
        """Returns how many of them had no holder."""
        idle = len(self._idle)
        for page in cached_pages:
            self.holders[page] += 1
            self._idle.pop(page, None)
        return idle - len(self._idle)

    def release(self, pages: Iterable[int], evict_first: bool = False) -> int:
        """Those released earlier are evicted earlier. Returns how many have no holder now."""
        available = self.available
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
                self._idle.move_to_end(page, last=not evict_first)
            else:
                self._free.append(page)
        return self.available - available

    def find(self, group: int, key: PageKey) -> int:
        return self._cached.get((group, key), NO_PAGE)

    def publish(self, group: int, key: PageKey, page: int) -> int:
        """Enters a page into the prefix cache. Returns it, or the equal page that was there first."""
        entry = (group, key)
        cached = self._cached.setdefault(entry, page)
        self._keys[cached] = entry
        return cached

    def touch(self, page: int) -> None:
        """Makes an idle page the last to be evicted."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def clear_prefix_cache(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._cached.clear()
        self._keys.clear()

    def _evict_one(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._cached[self._keys.pop(page)]
        self._free.append(page)
