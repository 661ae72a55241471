"""Writes long lists of logprobs as JSON piece by piece. As Python objects they take ten times the memory."""

from collections.abc import Iterable
from itertools import islice

import orjson

_ITEMS_PER_PIECE = 64


def extend_json(text: bytearray, items: Iterable[object]) -> None:
    """Add to the contents of a JSON list, which lack its brackets."""
    remaining = iter(items)
    while piece := list(islice(remaining, _ITEMS_PER_PIECE)):
        if text:
            text += b","
        text += orjson.dumps(piece)[1:-1]


def enclosed(text: bytearray) -> orjson.Fragment:
    return orjson.Fragment(b"".join((b"[", text, b"]")))


def json_list(items: Iterable[object]) -> orjson.Fragment:
    extend_json(text := bytearray(), items)
    return enclosed(text)
