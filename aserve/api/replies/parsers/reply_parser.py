"""Splits the streamed text of one reply into reasoning, content and tool calls."""

from collections.abc import Mapping, Sequence

from aserve.api.replies.parsers.cursor import Cursor, Reading
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat
from aserve.api.replies.parsers.pieces import Content, Piece
from aserve.api.replies.parsers.reasoning import ReasoningFormat, Thinking
from aserve.api.replies.parsers.tools import Tool
from aserve.api.replies.parsers.writer import PieceWriter


class ReplyParser:
    """A call begins once its name and the start of its arguments are seen. Anything less is content.

    Whitespace is dropped next to a call, and next to a thinking block that comes before any content. All other text
    comes back unchanged.
    """

    def __init__(
        self,
        reasoning_format: ReasoningFormat | None,
        thinking: Thinking,
        separate_reasoning: bool,
        tool_format: ToolFormat | None,
        tools: Mapping[str, Tool],
        parallel: bool,
        continues_content: bool,
    ) -> None:
        self._reasoning_format = reasoning_format
        self._thinking = thinking
        self._separate_reasoning = separate_reasoning
        self._tool_format = tool_format
        self._tools = tools
        self._cursor = Cursor()
        self._writer = PieceWriter(parallel, has_content=continues_content)
        self._gave_up_at = 0  # Where the text last proved not to be a call.
        self._reading = self._reply()

    @property
    def calls(self) -> int:
        """How many calls have begun. If any has, a finish reason of `stop` becomes `tool_calls`; `length` stays."""
        return self._writer.calls

    def feed(self, text: str) -> list[Piece]:
        """Take more text, and return the pieces that are now certain."""
        if not (self._reasoning_format or self._tool_format):
            return [Content(text)] if text else []
        self._cursor.text += text
        next(self._reading, None)
        return self._writer.take()

    def finish(self, is_cut: bool = False) -> list[Piece]:
        """End the reply, and return whatever was held back. A call that the model itself left open is closed."""
        self._cursor.ended, self._cursor.is_cut = True, is_cut
        return self.feed("")

    def _reply(self) -> Reading[None]:
        cursor, writer, call_format = self._cursor, self._writer, self._tool_format
        markers = self._reasoning_format
        if markers and self._thinking != "none":
            yield from self._first_thinking_block(markers)
        if call_format and call_format.may_open_bare:
            yield from self._calls(cursor, writer)
        triggers = call_format.triggers if call_format else ()
        if markers and markers.may_recur:
            triggers = (*triggers, markers.start, *markers.tokens)
        while trigger := (yield from cursor.until(triggers, writer.content)):
            if markers and trigger == markers.start:
                yield from self._thinking_block(markers, trigger)
                continue
            if markers and trigger in markers.tokens:  # A stray reasoning marker is dropped from the content.
                continue
            start = cursor.position = cursor.position - len(trigger)
            if not (yield from self._calls(cursor, writer)):
                self._skip_rejected(cursor, trigger, triggers)
                writer.content(cursor.text[start : cursor.position])
        writer.release_space()

    def _first_thinking_block(self, markers: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip()
        if (yield from cursor.accept(markers.start)) or self._thinking == "open":
            yield from self._thinking_block(markers, cursor.text[: cursor.position])
        else:
            cursor.position = 0

    def _thinking_block(self, markers: ReasoningFormat, opening: str) -> Reading[None]:
        """Read the rest of a block, whose `opening` text has been consumed."""
        cursor, writer = self._cursor, self._writer
        if not self._separate_reasoning:
            writer.content(opening)
        else:
            if writer.has_content:
                writer.release_space()
            writer.drop_space()
            yield from cursor.skip()
        sink = writer.reasoning if self._separate_reasoning else writer.content
        call_format = self._tool_format
        triggers = [trigger for trigger in call_format.triggers if trigger in call_format.tokens] if call_format else []
        marker = yield from cursor.until([markers.end, *triggers], sink)
        if marker in triggers:  # Only what follows tells a call from a thought about one, so the text waits.
            rest, end = yield from cursor.text_until(markers.end)
            held, marker = marker + rest, end
            calls_start = len(held) if end or cursor.is_cut else (yield from self._start_of_last_calls(held, triggers))
            sink(held[:calls_start])
            yield from self._calls(Cursor(held[calls_start:], ended=True), writer)
        if not self._separate_reasoning:
            writer.content(marker)
            return
        writer.drop_space()
        if not writer.has_content:
            yield from cursor.skip()

    def _start_of_last_calls(self, text: str, triggers: list[str]) -> Reading[int]:
        """Where the calls begin with which a model has ended its reply, though it never closed its thinking block."""
        cursor = Cursor(text, ended=True)
        while trigger := (yield from cursor.until(triggers, lambda _: None)):
            start = cursor.position = cursor.position - len(trigger)
            if not (yield from self._calls(cursor, PieceWriter(parallel=True))):
                self._skip_rejected(cursor, trigger, triggers)
            elif cursor.position == len(text):
                return start
        return len(text)

    def _calls(self, cursor: Cursor, writer: PieceWriter) -> Reading[bool]:
        """Read as many calls as come next, and say whether there was one."""
        call_format, found = self._tool_format, False
        assert call_format
        markers: set[str] = set()
        while True:
            start = cursor.position
            markers |= yield from cursor.skip(*call_format.triggers, *call_format.leaders)
            if not (yield from call_format.read_call(CallSite(cursor, writer, self._tools, markers))):
                self._gave_up_at, cursor.position = cursor.position, start
                return found
            found = True
            trailers = yield from cursor.skip(*call_format.trailers)
            if trailers.intersection(call_format.tokens):  # Otherwise the markers hold for the next call in a list.
                markers = set()

    def _skip_rejected(self, cursor: Cursor, trigger: str, triggers: Sequence[str]) -> None:
        """Scanning again what `_calls` has rejected would be quadratic if a model repeats a trigger."""
        cursor.position = max(cursor.position + len(trigger), self._gave_up_at - max(map(len, triggers)))
