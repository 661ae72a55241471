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
_STRING_BODY = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # May be set back to any value that it has had since the last `until`.
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def accept(self, *literals: str) -> Reading[str]:
        """Consume and return the first of the literals that comes next, or nothing."""
        for literal in literals:
            while True:
                ahead = self.text[self.position : self.position + len(literal)]
                if ahead == literal:
                    self.position += len(literal)
                    return literal
                if self.ended or not literal.startswith(ahead):
                    break
                yield
        return ""

    def skip(self, *literals: str) -> Reading[bool]:
        """Consume any run of whitespace and these literals, and say whether a literal was in it."""
        found = False
        while True:
            yield from self._run(_SPACE)
            if not (yield from self.accept(*literals)):
                return found
            found = True

    def word(self) -> Reading[str]:
        start = self.position
        yield from self._run(_WORD)
        return self.text[start : self.position]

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
            if self.position == len(self.text):
                self.text, self.position = "", 0
        return ""

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Pass on one object, array or string, and say whether it was closed. Only its nesting is checked."""
        depth = 0
        while char := (yield from self.peek()):
            if char == '"':
                if not (yield from self._string(sink)):
                    return False
            elif char in "{[" or (depth and char in "}]"):
                depth += 1 if char in "{[" else -1
                self._take(sink)
            else:
                return False  # Inside a value this is the start of a marker: the model forgot a bracket.
            if not depth:
                return True
            yield from self._run(_BETWEEN_STRINGS, sink)
        return False

    def _string(self, sink: Sink) -> Reading[bool]:
        self._take(sink)
        while True:
            yield from self._run(_STRING_BODY, sink)
            if (char := self._take(sink)) != "\\":
                return char == '"'
            yield from self.peek()
            self._take(sink)

    def _take(self, sink: Sink) -> str:
        char = self.text[self.position : self.position + 1]
        self.position += len(char)
        sink(char)
        return char

    def _run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        while True:
            start, self.position = self.position, _end_of(pattern, self.text, self.position)
            if sink:
                sink(self.text[start : self.position])
            if self.position < len(self.text) or self.ended:
                return
            yield


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start
