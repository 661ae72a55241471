"""The keys of the prefix cache. Two pages with one key hold the same KV."""

from hashlib import sha256

from aserve.scheduling.sequence import Sequence

PageKey = bytes
"""A hash of the key of the page before, the page's tokens, and the request's `extra_keys` that begin in it."""

_ROOT = bytes(32)


def page_keys(sequence: Sequence, count: int, page_size: int) -> list[PageKey]:
    """The keys of at least the first `count` pages, which must be full. Each is hashed once in the sequence's life."""
    keys, tokens = sequence.page_keys, sequence.tokens
    if len(keys) < count:
        extras: dict[int, bytes] = {}
        for position, extra in sequence.request.extra_keys:
            page = position // page_size
            extras[page] = extras.get(page, b"") + sha256(b"%d %b" % (position, extra)).digest()
        key = keys[-1] if keys else _ROOT
        for page in range(len(keys), count):
            start = page * page_size
            key = sha256(key + tokens[start : start + page_size].tobytes() + extras.get(page, b"")).digest()
            keys.append(key)
    return keys
