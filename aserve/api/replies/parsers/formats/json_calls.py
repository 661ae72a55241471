"""Formats whose arguments are a JSON object: Hermes', Llama 3's, Mistral's, DeepSeek's and Kimi K2's."""

import json
from dataclasses import dataclass, replace

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.replies.parsers.arguments import read_value
from aserve.api.replies.parsers.cursor import Cursor, Reading
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat
from aserve.api.replies.parsers.parameters import Parameters

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")
_CALL_ID = "[CALL_ID]"  # Unlike other joiners, Mistral's is followed by an id.


@dataclass(frozen=True, kw_only=True)
class JsonFormat(ToolFormat):
    """A call is an object with the name inside, or a bare name, a joiner and the arguments."""

    joiners: tuple[str, ...] = ()
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_call: str = "}"
    separator: str = "\n"

    def read_call(self, site: CallSite) -> Reading[bool]:
        if (yield from site.cursor.accept("{")):
            return (yield from self._read_object(site))
        return bool(site.markers) and (yield from self._read_named(site))

    def name_and_id(self, word: str) -> tuple[str, str | None]:
        return word, None

    def _read_named(self, site: CallSite) -> Reading[bool]:
        cursor = site.cursor
        name, call_id = self.name_and_id((yield from cursor.word()))
        if not self.names_a_tool(name, site):
            return False
        yield from cursor.skip()
        joiner = yield from cursor.accept(*self.joiners)
        if joiner == _CALL_ID:
            yield from cursor.word()
        yield from cursor.skip(*self.joiners)
        if not joiner or (yield from cursor.peek()) != "{":
            return False
        site.writer.begin_call(name, call_id)
        yield from read_value(cursor, site.writer.arguments)
        return True

    def _read_object(self, site: CallSite) -> Reading[bool]:
        cursor, writer = site.cursor, site.writer
        name = arguments = None
        while key := (yield from _key(cursor)):
            if key in _ARGUMENT_KEYS and name and (yield from cursor.peek()) == "{":
                writer.begin_call(name)
                if (yield from read_value(cursor, writer.arguments)):
                    yield from _skip_rest_of_object(cursor)
                return True
            if key not in ("name", *_ARGUMENT_KEYS, *_OTHER_KEYS):
                return False
            value = yield from _whole_value(cursor)
            if key == "name":
                if not isinstance(decoded := _decode(value), str) or not self.names_a_tool(decoded, site):
                    return False
                name = _without_surrogates(decoded)
            elif key in _ARGUMENT_KEYS and not (arguments := _as_object_text(value)):
                return False
        # The arguments came before the name, came as a string, or never came.
        if key is None or not name or not (arguments or site.markers) or not (yield from cursor.accept("}")):
            return False
        writer.begin_call(name)
        writer.arguments(arguments or "{}")
        return True


@dataclass(frozen=True, kw_only=True)
class _KimiFormat(JsonFormat):
    """The name comes inside an id, `functions.NAME:0`, and the model expects the same id in the history."""

    def name_and_id(self, word: str) -> tuple[str, str | None]:
        name, _, number = word.rpartition(":")
        if not number.isdecimal():
            return word.removeprefix("functions."), None
        return name.removeprefix("functions."), word

    def arguments_grammar(self, parameters: Parameters) -> Node:
        number, joiner = nodes.regex("[0-9]{1,6}"), nodes.literal(self.joiners[0])
        return nodes.sequence(number, joiner, super().arguments_grammar(parameters))


def _skip_rest_of_object(cursor: Cursor) -> Reading[None]:
    start = cursor.position
    while (yield from _key(cursor)):
        yield from _whole_value(cursor)
    if not (yield from cursor.accept("}")):
        cursor.position = start


def _key(cursor: Cursor) -> Reading[str | None]:
    """The next member's key, read up to its value. Empty if no member follows, None if it is malformed."""
    yield from cursor.skip(",")
    if not (yield from cursor.sees('"', "'")):
        return ""
    key = _decode((yield from _whole_value(cursor)))
    return key if isinstance(key, str) and key and (yield from cursor.skip(":")) else None


def _whole_value(cursor: Cursor) -> Reading[str]:
    parts: list[str] = []
    return "".join(parts) if (yield from read_value(cursor, parts.append)) else ""


def _decode(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _without_surrogates(text: str) -> str:
    """An escape may have spelled a lone surrogate, which cannot be sent."""
    return text.encode(errors="replace").decode()


def _as_object_text(text: str) -> str | None:
    """Arguments as the text of an object, from that or from the null or string that models sometimes write."""
    if text == "null":
        return "{}"
    if isinstance(inner := _decode(text), str):
        text = _without_surrogates(inner)
    return text if isinstance(_decode(text), dict) else None


PLAIN_JSON = JsonFormat(
    triggers=("<tool_call>", "```json"),
    leaders=("[",),
    trailers=("</tool_call>", "```", ",", "]"),
    may_open_bare=True,
    tokens=("<tool_call>", "</tool_call>"),
)
"""For a model with no known format, which the prompt asks for bare JSON. Models tend to wrap it all the same."""

HERMES = JsonFormat(
    triggers=("<tool_call>",),
    trailers=("</tool_call>",),
    tokens=("<tool_call>", "</tool_call>"),
    before_name='<tool_call>\n{"name": "',
    after_call="}\n</tool_call>",
)
LLAMA3 = JsonFormat(
    triggers=("<|python_tag|>",),
    trailers=(";", ","),
    may_open_bare=True,
    tokens=("<|python_tag|>",),
    opening="<|python_tag|>",
    after_name='", "parameters": ',
    separator="; ",
)

MISTRAL = JsonFormat(
    triggers=("[TOOL_CALLS]",),
    leaders=("[",),
    joiners=("[ARGS]", _CALL_ID),
    trailers=(",", "]"),
    tokens=("[TOOL_CALLS]", "[ARGS]", _CALL_ID),
    opening="[TOOL_CALLS][",
    separator=", ",
    closing="]",
    short_ids=True,
)
MISTRAL_NAME_FIRST = replace(
    MISTRAL, opening="", before_name="[TOOL_CALLS]", after_name="[ARGS]", after_call="", separator="", closing=""
)

_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = _DEEPSEEK_TOKENS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
DEEPSEEK_V31 = JsonFormat(
    triggers=(_CALLS_BEGIN, _CALL_BEGIN),
    joiners=(_SEP,),
    trailers=(_CALL_END, _CALLS_END),
    tokens=_DEEPSEEK_TOKENS,
    opening=_CALLS_BEGIN,
    before_name=_CALL_BEGIN,
    after_name=_SEP,
    after_call=_CALL_END,
    separator="",
    closing=_CALLS_END,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    leaders=(f"function{_SEP}",),
    joiners=("```json",),
    trailers=("```", _CALL_END, _CALLS_END),
    before_name=f"{_CALL_BEGIN}function{_SEP}",
    after_name="\n```json\n",
    after_call=f"\n```{_CALL_END}",
    separator="\n",
)

_SECTION_BEGIN, _KIMI_BEGIN, _ARGUMENT_BEGIN, _KIMI_END, _SECTION_END = _KIMI_TOKENS = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
KIMI_K2 = _KimiFormat(
    triggers=(_SECTION_BEGIN, _KIMI_BEGIN),
    joiners=(_ARGUMENT_BEGIN,),
    trailers=(_KIMI_END, _SECTION_END),
    tokens=_KIMI_TOKENS,
    opening=_SECTION_BEGIN,
    before_name=f"{_KIMI_BEGIN}functions.",
    after_name=":",
    after_call=_KIMI_END,
    separator="",
    closing=_SECTION_END,
    example_arguments=f'0{_ARGUMENT_BEGIN}{{"key": "value"}}',
)
