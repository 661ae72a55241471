"""Reads text that is still arriving. Each reader is a generator that pauses until it has enough to decide.

No decision depends on where the text was cut, so a parser written with these gives one result for every split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.:/-]*")


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.position = 0  # May be set back to any value that it has had since the last `until`.
        self.ended = ended
        self.is_cut = False  # A limit or a stop string ended the text, not the model.

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def is_at_cut(self) -> Reading[bool]:
        return not (yield from self.peek()) and self.is_cut

    def sees(self, *literals: str) -> Reading[str]:
        """The first of the literals that comes next, or nothing."""
        for literal in literals:
            while (ahead := self.text[self.position : self.position + len(literal)]) != literal:
                if self.ended or not literal.startswith(ahead):
                    break
                yield
            else:
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """Consume and return the first of the literals that comes next, or nothing."""
        literal = yield from self.sees(*literals)
        self.position += len(literal)
        return literal

    def skip(self, *literals: str) -> Reading[set[str]]:
        """Consume any run of whitespace and these literals, and return the literals that were in it."""
        found: set[str] = set()
        while True:
            yield from self.take(_SPACE)
            if not (literal := (yield from self.accept(*literals))):
                return found
            found.add(literal)

    def word(self) -> Reading[str]:
        return (yield from self.take(_WORD))

    def take(self, run: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Consume and return a run of some characters. `sink` gets them as they arrive."""
        first = self.position
        while True:
            start, self.position = self.position, _end_of(run, self.text, self.position)
            if sink:
                sink(self.text[start : self.position])
            if self.position < len(self.text) or self.ended:
                return self.text[first : self.position]
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Pass text on up to the first marker, and consume and return that; or to the end, and return nothing."""
        plain = re.compile(f"[^{re.escape(''.join(m[0] for m in markers))}]*" if markers else "(?s:.*)")
        while first := (yield from self.peek()):
            end = _end_of(plain, self.text, self.position)
            if end == self.position:
                if marker := (yield from self.accept(*markers)):
                    return marker
                sink(first)
                self.position += 1
            else:
                sink(self.text[self.position : end])
                self.position = end
            if self.position == len(self.text) and not self.ended:
                self.text, self.position = "", 0
        return ""

    def text_until(self, *markers: str) -> Reading[tuple[str, str]]:
        """Like `until`, but returns the text too."""
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start
