"""Orders decodes so that requests with a common cached prefix are adjacent, and attention can read it once."""

from bisect import bisect_left

from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.sequence import Sequence

_MIN_SHARED_TOKENS = 128  # Less is not worth a separate pass.


def sort_by_common_prefix(
    decodes: list[Sequence], cache: CacheManager
) -> tuple[list[Sequence], list[tuple[int, int, int]]]:
    """The new order, and for each common prefix its first decode, the end of its decodes, and its length."""
    if not cache.full_groups:
        return decodes, []
    holders, least = cache.pool.holders, -(-_MIN_SHARED_TOKENS // cache.page_size)
    alone: list[Sequence] = []
    by_last_shared_page: dict[tuple[int, ...], list[Sequence]] = {}
    for sequence in decodes:
        pages = cache.full_groups[0].pages_of(sequence)
        if len(pages) < least or holders[pages[least - 1]] == 1:
            alone.append(sequence)
            continue
        num_shared = bisect_left(pages, True, least, key=lambda page: holders[page] == 1)
        last_pages = (group.pages_of(sequence)[num_shared - 1] for group in cache.full_groups)  # Each evicts apart.
        by_last_shared_page.setdefault((num_shared, *last_pages), []).append(sequence)

    ordered: list[Sequence] = []
    common_prefixes = []
    for (num_shared, *_), members in by_last_shared_page.items():
        if len(members) > 1:
            common_prefixes.append((len(ordered), len(ordered) + len(members), num_shared * cache.page_size))
        ordered += members
    return ordered + alone, common_prefixes
