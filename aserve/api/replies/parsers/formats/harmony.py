"""gpt-oss's format. A reply is a series of messages, whose headers tell reasoning, answer and calls apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.replies.parsers.arguments import escape, read_value
from aserve.api.replies.parsers.cursor import Cursor, Reading, Sink
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat, with_strict_schemas_only
from aserve.api.replies.parsers.reasoning import HARMONY_CHANNELS, THINK
from aserve.api.replies.parsers.reply_parser import ReplyParser
from aserve.api.replies.parsers.tools import Tool

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = (_START, _CHANNEL, "to=")
_HEADER_TEXT = re.compile("[^<]*")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")
_HEADER_WORDS = re.compile(r"^(?:<\|\w+\|>|assistant|analysis|commentary|final|\s)*")


class HarmonyParser(ReplyParser):
    def _reply(self) -> Reading[None]:
        cursor, writer = self._cursor, self._writer
        yield from cursor.skip()
        if not (yield from cursor.sees(*_HEADER_STARTS)):  # The prompt has written the header.
            cursor.position = 0
            yield from (self._analysis() if self._thinking == "open" else _body(cursor, writer.content))
        while (yield from cursor.peek()):
            if self._tool_format and (yield from HARMONY.read_call(CallSite(cursor, writer, self._tools, set()))):
                continue
            header, found = yield from cursor.text_until(_MESSAGE)
            if not found:  # Unless the header was cut, the model has gone on to its words without the marker.
                writer.content("" if cursor.is_cut else _HEADER_WORDS.sub("", header))
            elif f"{_CHANNEL}analysis" in header:
                yield from self._analysis()
            else:
                yield from _body(cursor, writer.content)
        writer.release_space()

    def _analysis(self) -> Reading[None]:
        cursor, writer = self._cursor, self._writer
        if self._separate_reasoning:
            yield from _body(cursor, writer.reasoning)
            writer.drop_space()
        else:  # The template refuses its own markers in a history, so the usual ones stand in for them.
            writer.content(THINK.start)
            yield from _body(cursor, writer.content)
            writer.content("" if (yield from cursor.is_at_cut()) else THINK.end)


@dataclass(frozen=True, kw_only=True)
class HarmonyFormat(ToolFormat):
    def read_call(self, site: CallSite) -> Reading[bool]:
        """Read a message that has a recipient, which may stand before or after the channel. Others stay unread."""
        cursor, writer = site.cursor, site.writer
        start = cursor.position
        while (yield from cursor.take(_HEADER_TEXT)) or (yield from cursor.accept(_START, _CHANNEL, _CONSTRAIN)):
            pass
        recipient = _RECIPIENT.search(cursor.text, start, cursor.position)
        if not (recipient and (yield from cursor.accept(_MESSAGE))):
            cursor.position = start
            return False
        writer.begin_call(recipient[1])
        yield from cursor.skip()
        if (yield from cursor.sees("{")):
            yield from read_value(cursor, writer.arguments)
            yield from cursor.skip()
            yield from _body(cursor, writer.content)
        elif (yield from cursor.accept(*_ENDS)) or not (yield from cursor.peek()):
            writer.arguments("{" if (yield from cursor.is_at_cut()) else "{}")
        else:  # Free text, as the model writes it for its built-in tools.
            writer.arguments('{"input": "')
            yield from _body(cursor, lambda text: writer.arguments(escape(text)))
            writer.arguments("" if (yield from cursor.is_at_cut()) else '"}')
        return True

    def forced_grammar(self, tools: Sequence[Tool], parallel: bool) -> Node:
        return super().forced_grammar(tools, parallel=False)  # A call ends with a stop token.

    def auto_grammar(self, tools: Sequence[Tool], parallel: bool) -> Node:
        channels = HARMONY_CHANNELS
        preamble = nodes.tag(f"{_CHANNEL}commentary{_MESSAGE}", nodes.ANY_TEXT, channels.end)
        before = nodes.optional(nodes.sequence(preamble, nodes.literal(channels.after_end)))
        answer = nodes.tag(channels.answer_header, nodes.ANY_TEXT)
        return nodes.sequence(before, nodes.either(answer, self.forced_grammar(with_strict_schemas_only(tools), False)))


def _body(cursor: Cursor, sink: Sink) -> Reading[None]:
    """A message's text. The next header ends it too, if the model forgets the end marker."""
    marker = yield from cursor.until((*_ENDS, _START, _CHANNEL), sink)
    if marker in (_START, _CHANNEL):
        cursor.position -= len(marker)


HARMONY = HarmonyFormat(
    tokens=(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS),
    stop_tokens=("<|call|>",),
    before_name=f"{_CHANNEL}commentary to=functions.",
    after_name=f" {_CONSTRAIN}json{_MESSAGE}",
)
