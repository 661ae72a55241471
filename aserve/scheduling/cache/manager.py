"""All cache groups as one cache. The step scheduler asks it for room, and knows nothing of pages' kinds."""

from typing import NamedTuple

from aserve.scheduling.cache.config import CacheConfig
from aserve.scheduling.cache.full import FullGroup
from aserve.scheduling.cache.group import CacheGroup
from aserve.scheduling.cache.keys import page_keys
from aserve.scheduling.cache.pages import PagePool
from aserve.scheduling.cache.recurrent import RecurrentGroup
from aserve.scheduling.cache.window import WindowGroup
from aserve.scheduling.sequence import Sequence


class Hit(NamedTuple):
    length: int = 0  # From here every group lets the request go on.
    fork: int = 0  # Here it leaves an earlier request's tokens, even if some group has lost that place.


class CacheManager:
    """Steps run on one stream, in the order they were scheduled.

    So a page may be handed on while a step that uses it is still running, and it enters the prefix cache as soon as
    the step that fills it is scheduled.
    """

    def __init__(self, config: CacheConfig, pool_pages: int, capacity: int, reuse_prefixes: bool = True) -> None:
        """`capacity` is the most pages that one group of KV may hold."""
        self.page_size = config.page_size
        self._capacity = capacity
        self.pool = PagePool(pool_pages)
        self.groups = [self._make_group(config, index) for index in range(len(config.windows))]
        if config.state_pages:
            self.groups.append(RecurrentGroup(len(self.groups), self.pool, self.page_size, config.state_pages))
        self.full_groups = [self.groups[index] for index, window in enumerate(config.windows) if window is None]
        self._reuse_prefixes = reuse_prefixes

    def _make_group(self, config: CacheConfig, index: int) -> CacheGroup:
        window = config.windows[index]
        if window is None:
            return FullGroup(index, self.pool, self.page_size, self._capacity)
        return WindowGroup(index, self.pool, self.page_size, self._capacity, window, config.window_pages(window))

    @property
    def used_tokens(self) -> int:
        """Out of the capacity. Where windows or states fill the pool first, it is their share of the pool."""
        pool = self.pool
        share_of_pool = -(-(pool.size - pool.available) * self._capacity // pool.size)
        return max(self.groups[0].num_held, share_of_pool) * self.page_size

    def can_hold(self, sequence: Sequence) -> bool:
        """Whether it could run to its end alone."""
        return self.pages_until(sequence, sequence.max_length) <= self._capacity

    def pages_until(self, sequence: Sequence, end: int) -> int:
        return -(-_with_kv(sequence, end) // self.page_size)

    def find_hit(self, sequence: Sequence, limit: int) -> Hit:
        """The longest cached prefix of at most `limit` tokens."""
        if not self._reuse_prefixes:
            return Hit()
        keys = page_keys(sequence, limit // self.page_size, self.page_size)
        fork = length = self.groups[0].longest_hit(keys, limit)
        accepted, index = 1, 0
        while accepted < len(self.groups):  # A length that one group lowers must be put to the others again.
            index = (index + 1) % len(self.groups)
            offer = self.groups[index].longest_hit(keys, length)
            accepted = accepted + 1 if offer == length else 1
            length = offer
        return Hit(length, fork)

    def can_admit(self, sequence: Sequence, hit: Hit, end: int, headroom: int) -> bool:
        """Whether its prompt fits, with `headroom` pages left over in each group."""
        end = _with_kv(sequence, end)
        return self._has_room([g.pages_to_admit(sequence.page_keys, hit.length, end, headroom) for g in self.groups])

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        sequence.may_publish = self._reuse_prefixes
        sequence.reuse_points = (hit.length, hit.fork, sequence.prompt_length)
        sequence.num_allocated = hit.length
        for group in self.groups:
            group.attach(sequence, sequence.page_keys, hit.length)

    def allocate(self, sequence: Sequence, end: int) -> bool:
        """Makes room for the positions before `end` in every group, or in none."""
        end = _with_kv(sequence, end)
        if not self._has_room([group.pages_to_allocate(sequence, end) for group in self.groups]):
            return False
        for group in self.groups:
            group.allocate(sequence, end)
        sequence.num_allocated = self.pages_until(sequence, end) * self.page_size
        return True

    def publish(self, sequence: Sequence) -> None:
        if sequence.may_publish:
            for group in self.groups:
                group.publish(sequence, sequence.num_committed)

    def trim(self, sequence: Sequence) -> None:
        """Call it before adding the sequence to a step: that step's other requests may get the pages it lets go of."""
        for group in self.groups:
            group.trim(sequence, sequence.num_committed)

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)

    def take_page_edits(self) -> list[list[int]]:
        return [group.take_page_edits() for group in self.groups]

    def _has_room(self, pages_by_group: list[int]) -> bool:
        return sum(pages_by_group) <= self.pool.available and all(
            group.num_held + pages <= group.max_held for group, pages in zip(self.groups, pages_by_group, strict=True)
        )


def _with_kv(sequence: Sequence, end: int) -> int:
    """A request's last token is never run, so it needs no slot."""
    return min(end, sequence.max_length - 1)
