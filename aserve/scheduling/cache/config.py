"""The model's cache groups, and how many pages they need."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheConfig:
    """A pool's capacity is the pages that each full-attention group can hold, and so the longest request.

    The pool must have those, and beside them one request's windows and recurrent states. The groups have no fixed
    shares: many short requests put more of the pool into those, and a few long ones more into full attention.
    """

    page_size: int
    windows: tuple[int | None, ...]  # By cache group, the longest first. None is full attention.
    prefill_budget: int
    max_drafts: int = 0
    state_pages: int = 0  # Of one recurrent state. If there is such, its group follows those of KV.

    def window_pages(self, window: int, requests: int = 1) -> int:
        """The most that so many requests hold in one window group, when one of them is in its prompt."""
        ahead = 3 * (self.max_drafts + 1)  # The step in flight, the next, and the drafts that the next one makes.
        each = self._pages(window) + self._pages(ahead) + 1  # The window may begin inside a page.
        return requests * each + self._pages(self.prefill_budget)

    def pool_pages(self, capacity: int, requests: int = 1) -> int:
        """For this capacity, shared by so many requests. If all layers slide, the first group has the capacity."""
        states = 3 * requests + 1  # Live ones, and snapshots to write, to start from and to keep.
        return (
            capacity
            + states * self.state_pages
            + sum(
                capacity if window is None else min(capacity, self.window_pages(window, requests))
                for window in self.windows[1:]
            )
        )

    def capacity(self, pool_pages: int) -> int:
        return bisect_right(range(1, pool_pages + 1), pool_pages, key=self.pool_pages)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
