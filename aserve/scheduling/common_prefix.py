"""Orders decodes so that requests with a common cached prefix are adjacent, and attention can read it once."""

from bisect import bisect_left

from aserve.scheduling.sequence import Sequence

_MIN_SHARED_TOKENS = 128  # Less is not worth a separate pass.


def group_by_prefix(
    decodes: list[Sequence], holders: list[int], page_size: int
) -> tuple[list[Sequence], list[tuple[int, int, int]]]:
    """The new order, and for each group its first index, its end and the tokens that it shares."""
    least = -(-_MIN_SHARED_TOKENS // page_size)
    alone: list[Sequence] = []
    groups: dict[tuple[int, int], list[Sequence]] = {}
    for sequence in decodes:
        pages = sequence.pages
        if sequence.shared_pages < least or holders[pages[least - 1]] == 1:
            alone.append(sequence)
            continue
        depth = bisect_left(pages, True, least, sequence.shared_pages, key=lambda page: holders[page] == 1)
        groups.setdefault((pages[depth - 1], depth), []).append(sequence)

    ordered: list[Sequence] = []
    common_prefixes = []
    for (_, depth), members in groups.items():
        if len(members) > 1:
            common_prefixes.append((len(ordered), len(ordered) + len(members), depth * page_size))
        ordered += members
    return ordered + alone, common_prefixes
