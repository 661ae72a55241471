"""A cache group is a set of layers that keep the same positions of a request, and so share one page table."""

from typing import Protocol

from aserve.scheduling.cache.keys import PageKey
from aserve.scheduling.sequence import Sequence


class CacheGroup(Protocol):
    """One kind of cache. Lengths and positions count tokens, and a hit's length is a whole number of pages."""

    num_held: int  # Distinct pages that running requests hold.
    max_held: int

    def longest_hit(self, keys: list[PageKey], limit: int) -> int:
        """The greatest length, up to `limit`, from which this group lets a request go on."""

    def pages_to_admit(self, keys: list[PageKey], hit: int, end: int, headroom: int) -> int:
        """The most pages, beyond those that others hold, that a request takes on its way from `hit` to `end`.

        A group in which requests grow adds `headroom`.
        """

    def attach(self, sequence: Sequence, keys: list[PageKey], hit: int) -> None:
        """Gives a sequence that has just got its row the pages of its hit."""

    def pages_to_allocate(self, sequence: Sequence, end: int) -> int: ...

    def allocate(self, sequence: Sequence, end: int) -> None:
        """Makes room for the positions before `end`. The caller has checked that the pool has the pages."""

    def publish(self, sequence: Sequence, upto: int) -> None:
        """Offers the prefix cache what the sequence has computed before `upto`."""

    def trim(self, sequence: Sequence, committed: int) -> None:
        """Lets go of what no query at `committed` or later reads."""

    def free(self, sequence: Sequence) -> None: ...

    def pages_of(self, sequence: Sequence) -> list[int]:
        """The pages that it holds. For KV, that is its row of the page table."""

    def take_page_edits(self) -> list[int]:
        """The changes to the page table since the last call, as in `Step.page_edits`."""
