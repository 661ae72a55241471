"""Compiles a request's `stop_regex` fields, within bounds: the library has none of its own."""

import math

import regex

from aserve.errors import RequestError

_MAX_REPEATS = 10_000
_MAX_UNROLLED = 1_000_000  # Characters. Each takes some 30 bytes.
_MATCH_SECONDS = 0.25


class StopRegexCompiler:
    """One request's patterns, each compiled once."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._unrolled = 0

    def compile(self, source: str) -> regex.Pattern[str]:
        if source not in self._compiled:
            self._charge(source)
            self._compiled[source] = _compile(source)
        return self._compiled[source]

    def _charge(self, source: str) -> None:
        if regex.search(r"\(\?\w*x[\w-]*[:)]", source):  # Spaces and comments could hide a count from the next check.
            raise RequestError("A stop_regex cannot use the verbose flag.")
        # The library unrolls counted repeats. Only a count on a group, or on another repeat, can enclose a second.
        enclosing = [int(count) or 1 for count in regex.findall(r"(?<=[)}*+?])\{([0-9]+)", source)]
        innermost = [int(count) or 1 for count in regex.findall(r"(?<![)}*+?])\{([0-9]+)", source)]
        repeats = math.prod(enclosing) * max(innermost, default=1)
        if repeats > _MAX_REPEATS:
            raise RequestError(f"The repeat counts in a stop_regex may multiply to at most {_MAX_REPEATS}.")
        self._unrolled += repeats * len(source)
        if self._unrolled > _MAX_UNROLLED:
            raise RequestError(
                f"Each stop_regex's length times its repeat counts may add up to {_MAX_UNROLLED} at most."
            )


def _compile(source: str) -> regex.Pattern[str]:
    try:
        pattern = regex.compile(source, cache_pattern=False)
        matches_nothing = pattern.match("", timeout=_MATCH_SECONDS)
    except (regex.error, ValueError, OverflowError, RecursionError, TimeoutError) as error:
        raise RequestError(f"The stop_regex {source!r} is invalid: {error}.") from None
    if matches_nothing:
        raise RequestError(f"The stop_regex {source!r} matches the empty text.")
    return pattern
