"""Rewrites a call's arguments as JSON while they arrive, from JSON or from something like it.

Valid JSON comes out as it was written. The rest is repaired: raw line breaks, unknown escapes and stray quotes in a
string, missing or extra commas, missing brackets, bare keys, single quotes, and Python's constants and keywords.
Nothing is added to a text that was cut, so that a client never takes half an argument for the whole.
"""

import json
import re
from typing import Any

import orjson

from aserve.api.replies.parsers.cursor import Cursor, Reading, Sink

RAW_QUOTE = '<|"|>'
"""Gemma 4's quote. Nothing is escaped between two of them."""

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MARKER_STARTS = "<`"  # Outside a string these begin a marker, so the model has forgotten a bracket.
_MAX_DEPTH = 100  # Each level takes two frames of Python's stack.
_GAP = re.compile(r"[ \t\r\n,]*")
_SPACE = re.compile(r"[ \t\r\n]*")
_INDENT = re.compile(r"[ \t]*")
_BARE_KEY = re.compile(r"""[^\n:=,{}\[\]()<`"']*""")
_BARE_VALUE = re.compile(r'[^\n,{}\[\]()<`"]*')
_STRING_BODY = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_RAW_BODY = re.compile("[^<]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def escape(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Pass on one value as JSON, and say whether it came to an end. `(a=1)` is an object."""
    return (yield from _JsonWriter(cursor, sink).value(0))


def parse_arguments(text: str) -> dict[str, Any]:
    """The object that a call's text stands for, even if that is cut or damaged. What is no object is kept as text."""
    if (arguments := _as_object(text.strip() or "{}")) is not None:
        return arguments
    cursor, parts = Cursor(text.strip(), ended=True), list[str]()
    next(read_value(cursor, parts.append), None)
    repaired = _as_object("".join(parts)) if cursor.position == len(cursor.text) else None
    return {"arguments": text} if repaired is None else repaired


def _as_object(text: str) -> dict[str, Any] | None:
    try:
        value = orjson.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class _JsonWriter:
    def __init__(self, cursor: Cursor, sink: Sink) -> None:
        self._cursor = cursor
        self._sink = sink

    def value(self, depth: int) -> Reading[bool]:
        cursor = self._cursor
        if opener := (yield from cursor.accept(*_CLOSERS)):
            is_object = opener == "{" or (opener == "(" and not depth)
            return depth < _MAX_DEPTH and (yield from self._container(_CLOSERS[opener], is_object, depth))
        if quote := (yield from cursor.accept('"', "'", RAW_QUOTE)):
            return (yield from self._string(quote))
        written = yield from cursor.take(_BARE_VALUE)
        if (yield from cursor.is_at_cut()):
            self._sink(written)
            return False
        word = written.strip()
        cursor.position -= len(written) - len(written.rstrip(" \t\r"))
        self._sink(word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word or "null", f'"{escape(word)}"'))
        return True

    def _container(self, closer: str, is_object: bool, depth: int) -> Reading[bool]:
        cursor, is_first = self._cursor, True
        self._sink("{" if is_object else "[")
        while True:
            gap = yield from cursor.take(_GAP)
            if (yield from self._is_at_close(is_object)):
                break
            separator = gap.replace(",", "") if is_first else gap if gap.count(",") == 1 else ", "
            if not is_object:
                self._sink(separator)
            elif not (yield from self._key(separator)):
                return False
            if not (yield from self.value(depth + 1)):
                return False
            is_first = False
        if (yield from cursor.is_at_cut()):
            return False
        if (yield from cursor.accept(closer)):
            self._sink(gap.replace(",", ""))
        self._sink("}" if is_object else "]")
        return True

    def _is_at_close(self, is_object: bool) -> Reading[bool]:
        """Whether a closing bracket, a marker or the end comes next. Mistral's markers begin with a bracket."""
        if (yield from self._cursor.sees(RAW_QUOTE)):
            return False
        char = yield from self._cursor.peek()
        return not char or char in f"}}]){_MARKER_STARTS}" or (is_object and char == "[")

    def _key(self, separator: str) -> Reading[bool]:
        """Pass on a key and its colon. If no key comes, the text stays unread."""
        cursor, start = self._cursor, self._cursor.position
        if quote := (yield from cursor.accept('"', "'", RAW_QUOTE)):
            self._sink(separator)
            if not (yield from self._string(quote)):
                return False
        else:
            key = (yield from cursor.take(_BARE_KEY)).strip()
            if not (key and (yield from cursor.sees(":", "="))):
                cursor.position = start
                return False
            self._sink(f'{separator}"{escape(key)}"')
        before = yield from cursor.take(_SPACE)
        if not (yield from cursor.accept(":", "=")) and (yield from cursor.is_at_cut()):
            return False
        self._sink(f"{before}:{(yield from cursor.take(_SPACE))}")
        return True

    def _string(self, quote: str) -> Reading[bool]:
        self._sink('"')
        is_closed = yield from (self._raw_text() if quote == RAW_QUOTE else self._escaped_text(quote))
        if not is_closed and self._cursor.is_cut:
            return False
        self._sink('"')
        return True

    def _raw_text(self) -> Reading[bool]:
        """Not `Cursor.until`, because the caller may yet go back to text that this would drop."""
        cursor = self._cursor
        while True:
            yield from cursor.take(_RAW_BODY, self._text)
            if (found := (yield from cursor.accept(RAW_QUOTE, "<"))) != "<":
                return bool(found)
            self._text(found)

    def _escaped_text(self, quote: str) -> Reading[bool]:
        cursor = self._cursor
        while True:
            yield from cursor.take(_STRING_BODY[quote], self._text)
            if (yield from cursor.accept("\\")):
                yield from self._escape_sequence()
            elif not (yield from cursor.accept(quote)):
                return False
            elif (yield from self._ends_string()):
                return True
            else:
                self._text(quote)

    def _ends_string(self) -> Reading[bool]:
        """A quote with more words behind it belongs to the string."""
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.take(_INDENT)
        char = yield from cursor.peek()
        cursor.position = start
        return not char or char in f",:}}])\r\n{_MARKER_STARTS}"

    def _escape_sequence(self) -> Reading[None]:
        cursor = self._cursor
        if char := (yield from cursor.accept(*'"\\/bfnrt')):
            self._sink(f"\\{char}")
        elif (yield from cursor.accept("'")):
            self._sink("'")
        elif (yield from cursor.accept("u")):
            digits = yield from cursor.take(_HEX)
            self._sink(f"\\u{digits}" if len(digits) >= 4 else f"\\\\u{digits}")
        else:
            self._text("\\")

    def _text(self, text: str) -> None:
        self._sink(escape(text))
