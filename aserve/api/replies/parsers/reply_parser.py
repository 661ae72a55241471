"""The parser of one reply: a thinking block first, then content with tool calls in it."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from aserve.api.replies.parsers.cursor import Cursor, Reading
from aserve.api.replies.parsers.formats import CALL_ID, THINK_CLOSE, THINK_OPEN, ToolFormat
from aserve.api.replies.parsers.pieces import Content, Piece, Reasoning, ToolCallArguments, ToolCallStart

Thinking = Literal["none", "optional", "open"]
"""Whether the reply has no thinking block, may open one, or starts inside one."""

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")


class ReplyParser:
    """A call begins once a known tool's name and the start of its arguments are seen. Anything less is content.

    Whitespace next to a thinking block or a call is dropped. All other text comes back unchanged.
    """

    def __init__(
        self,
        thinking: Thinking = "none",
        separate_reasoning: bool = True,
        tool_format: ToolFormat | None = None,
        tool_names: Collection[str] = (),
        parallel: bool = True,
    ) -> None:
        self.calls = 0
        """How many calls have begun. If any has, a finish reason of `stop` becomes `tool_calls`; `length` stays."""
        self._format = tool_format or ToolFormat()
        self._names = tool_names
        self._parallel = parallel
        self._drops_call = False  # Parallel calls are off, and the call being read is not the first.
        self._cursor = Cursor()
        self._gave_up_at = 0  # Where the text last proved not to be a call.
        self._pieces: list[Piece] = []
        self._held_space = ""
        self._has_markers = thinking != "none" or tool_format is not None
        self._reading = self._reply(thinking, separate_reasoning)

    def feed(self, text: str) -> list[Piece]:
        """Take more text, and return the pieces that are now certain."""
        if not self._has_markers:
            return [Content(text)] if text else []
        self._cursor.text += text
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        """End the reply, and return whatever was held back."""
        self._cursor.ended = True
        return self.feed("")

    def _reply(self, thinking: Thinking, separate_reasoning: bool) -> Reading[None]:
        cursor = self._cursor
        if thinking != "none":
            yield from self._thinking(thinking == "open", separate_reasoning)
        if self._format.may_open_bare:
            yield from self._calls()
        while trigger := (yield from cursor.until(self._format.triggers, self._content)):
            start = cursor.position = cursor.position - len(trigger)
            if not (yield from self._calls()):
                # Skip what `_calls` has rejected: scanning it again would be quadratic if a model repeats a trigger.
                longest = max(map(len, self._format.triggers))
                cursor.position = max(start + len(trigger), self._gave_up_at - longest)
                self._content(cursor.text[start : cursor.position])
        self._add(Content(self._held_space))

    def _thinking(self, is_open: bool, separate: bool) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip()
        if not (yield from cursor.accept(THINK_OPEN)) and not is_open:
            cursor.position = 0
        elif separate:
            yield from cursor.skip()
            yield from cursor.until([THINK_CLOSE], lambda text: self._add_text(Reasoning, text))
            self._held_space = ""
            yield from cursor.skip()
        else:
            cursor.position = 0
            self._content((yield from cursor.until([THINK_CLOSE], self._content)))

    def _calls(self) -> Reading[bool]:
        """Read as many calls as come next, and say whether there was one."""
        cursor, call_format = self._cursor, self._format
        found = False
        while True:
            start = cursor.position
            marked = yield from cursor.skip(*call_format.triggers, *call_format.leaders)
            if (yield from cursor.peek()) == "{":
                called = yield from self._call_as_object(marked)
            else:
                called = marked and (yield from self._call_by_name())
            if not called:
                self._gave_up_at, cursor.position = cursor.position, start
                return found
            found = True
            yield from cursor.skip(*call_format.trailers)

    def _call_by_name(self) -> Reading[bool]:
        cursor = self._cursor
        name = yield from cursor.word()
        if name not in self._names:
            return False
        yield from cursor.skip()
        joiner = yield from cursor.accept(*self._format.joiners)
        if joiner == CALL_ID:
            yield from cursor.word()
        yield from cursor.skip(*self._format.joiners)
        if not joiner or (yield from cursor.peek()) != "{":
            return False
        self._begin_call(name)
        yield from cursor.json_value(self._arguments)
        return True

    def _call_as_object(self, marked: bool) -> Reading[bool]:
        cursor = self._cursor
        cursor.position += 1
        name = arguments = None
        while key := (yield from self._key()):
            if key in _ARGUMENT_KEYS and name and (yield from cursor.peek()) == "{":
                self._begin_call(name)
                if (yield from cursor.json_value(self._arguments)):
                    yield from self._rest_of_object()
                return True
            if key not in ("name", *_ARGUMENT_KEYS, *_OTHER_KEYS):
                return False
            value = yield from self._whole_value()
            if key == "name":
                if not isinstance(decoded := _decode(value), str) or decoded not in self._names:
                    return False
                name = decoded
            elif key in _ARGUMENT_KEYS and not (arguments := _as_object_text(value)):
                return False
        # The arguments came before the name, came as a string, or never came.
        if key is None or not name or not (arguments or marked) or not (yield from cursor.accept("}")):
            return False
        self._begin_call(name)
        self._arguments(arguments or "{}")
        return True

    def _rest_of_object(self) -> Reading[None]:
        start = self._cursor.position
        while (yield from self._key()):
            yield from self._whole_value()
        if not (yield from self._cursor.accept("}")):
            self._cursor.position = start

    def _key(self) -> Reading[str | None]:
        """The next member's key, read up to its value. Empty if no member follows, None if it is malformed."""
        cursor = self._cursor
        yield from cursor.skip(",")
        if (yield from cursor.peek()) != '"':
            return ""
        key = _decode((yield from self._whole_value()))
        return key if isinstance(key, str) and key and (yield from cursor.skip(":")) else None

    def _whole_value(self) -> Reading[str]:
        parts: list[str] = []
        if word := (yield from self._cursor.word()):
            return word
        return "".join(parts) if (yield from self._cursor.json_value(parts.append)) else ""

    def _begin_call(self, name: str) -> None:
        self._held_space = ""
        self._drops_call = self.calls > 0 and not self._parallel
        if not self._drops_call:
            self._pieces.append(ToolCallStart(self.calls, name))
            self.calls += 1

    def _arguments(self, text: str) -> None:
        if not self._drops_call:
            self._add(ToolCallArguments(self.calls - 1, text))

    def _content(self, text: str) -> None:
        self._add_text(Content, text)

    def _add_text(self, kind: type[Content | Reasoning], text: str) -> None:
        """Trailing whitespace waits, because a marker may follow it."""
        if body := text.rstrip():
            self._add(kind(self._held_space + body))
            self._held_space = text[len(body) :]
        else:
            self._held_space += text

    def _add(self, piece: Content | Reasoning | ToolCallArguments) -> None:
        if not piece.text:
            return
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, Content | Reasoning | ToolCallArguments) and type(last) is type(piece):
            self._pieces[-1] = replace(last, text=last.text + piece.text)
        else:
            self._pieces.append(piece)


def _decode(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _as_object_text(text: str) -> str | None:
    """Arguments as the text of an object, from that or from the null or string that models sometimes write."""
    if text == "null":
        return "{}"
    if isinstance(inner := _decode(text), str):
        text = inner.encode(errors="replace").decode()  # An escape may have spelled a lone surrogate.
    return text if isinstance(_decode(text), dict) else None
