"""Compiles a request's `stop_regex` fields, within bounds.

The `regex` library writes counted repeats out as it compiles, so that the 15 characters `(a{9999}){9999}` become 100
million nodes. Compiling holds the GIL and has no timeout, so the size is estimated from the pattern beforehand.
"""

import math

import regex

from aserve.errors import RequestError

_MAX_COPIES = 10_000  # Of any one part of a pattern.
_MAX_EXPANDED_CHARS = 1_000_000  # For all of a request's patterns. Each character takes some 30 bytes.
_VERBOSE_FLAG = regex.compile(r"\(\?\w*x[\w-]*[:)]")
_COUNT_ON_GROUP = regex.compile(r"(?<=[)}*+?])\{([0-9]+)")  # As in `(ab){3}`, or on another repeat, as in `a{2}{3}`.
_COUNT_ON_ATOM = regex.compile(r"(?<![)}*+?])\{([0-9]+)")  # As in `a{3}` or `[a-z]{3}`.
_MATCH_SECONDS = 0.25


class StopRegexCompiler:
    """One request's patterns, each compiled once."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._expanded_chars = 0

    def compile(self, source: str) -> regex.Pattern[str]:
        if source not in self._compiled:
            self._check_size(source)
            self._compiled[source] = _compile(source)
        return self._compiled[source]

    def _check_size(self, source: str) -> None:
        if _VERBOSE_FLAG.search(source):  # Spaces and comments could hide a count from `_copies`.
            raise RequestError("A stop_regex cannot use the verbose flag.")
        copies = _copies(source)
        if copies > _MAX_COPIES:
            raise RequestError(f"The repeat counts in a stop_regex may multiply to at most {_MAX_COPIES}.")
        self._expanded_chars += copies * len(source)
        if self._expanded_chars > _MAX_EXPANDED_CHARS:
            raise RequestError(
                f"Each stop_regex's length times its repeat counts may add up to {_MAX_EXPANDED_CHARS} at most."
            )


def _copies(source: str) -> int:
    """How often the counts repeat the innermost part, if every counted group encloses the next.

    A count on an atom encloses nothing, so only the largest of those matters.
    """
    on_groups = [max(int(count), 1) for count in _COUNT_ON_GROUP.findall(source)]
    on_atoms = [max(int(count), 1) for count in _COUNT_ON_ATOM.findall(source)]
    return math.prod(on_groups) * max(on_atoms, default=1)


def _compile(source: str) -> regex.Pattern[str]:
    try:
        pattern = regex.compile(source, cache_pattern=False)
        matches_nothing = pattern.match("", timeout=_MATCH_SECONDS)
    except (regex.error, ValueError, OverflowError, RecursionError, TimeoutError) as error:
        raise RequestError(f"The stop_regex {source!r} is invalid: {error}.") from None
    if matches_nothing:
        raise RequestError(f"The stop_regex {source!r} matches the empty text.")
    return pattern
