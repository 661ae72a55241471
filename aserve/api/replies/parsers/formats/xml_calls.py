"""Formats with a pair of tags around each argument: Qwen's since Qwen3-Coder, GLM's and MiniMax's.

A value is raw text, which only the tool's schema can tell from a number or from JSON.
"""

import json
from dataclasses import dataclass, replace

import orjson

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.replies.parsers.arguments import escape, read_value
from aserve.api.replies.parsers.cursor import Cursor, Reading, Sink
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat
from aserve.api.replies.parsers.parameters import Member, Parameters, Schema, is_free_text, listed_strings
from aserve.api.replies.parsers.tools import Tool

_TYPES = {dict: {"object"}, list: {"array"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}}


@dataclass(frozen=True, kw_only=True)
class XmlFormat(ToolFormat):
    """An argument is written as: before_key KEY after_key before_value padding VALUE padding after_value line_end."""

    before_key: str
    after_key: str
    before_value: str = ""
    after_value: str
    padding: str = ""
    line_end: str = "\n"

    def read_call(self, site: CallSite) -> Reading[bool]:
        cursor, writer = site.cursor, site.writer
        name = yield from cursor.word()
        if not (site.markers and self.names_a_tool(name, site) and (yield from _accept_tag(cursor, self.after_name))):
            return False
        yield from cursor.skip()
        if not (yield from cursor.sees(self.before_key, *self.trailers)):
            return False
        writer.begin_call(name)
        writer.arguments("{")
        parameters, separator = Parameters(site.tools.get(name, Tool(name))), ""
        while (yield from cursor.skip(self.before_key)):
            key, found = yield from cursor.text_until(self.after_key)
            if not found:
                break
            if self.before_value:
                yield from _accept_tag(cursor, self.before_value)
            writer.arguments(f'{separator}"{escape(key.strip())}": ')
            yield from self._read_value(cursor, writer.arguments, parameters.branches_of(key.strip()))
            separator = ", "
        if not (yield from cursor.is_at_cut()):
            writer.arguments("}")
        return True

    def _read_value(self, cursor: Cursor, sink: Sink, branches: list[Schema]) -> Reading[None]:
        yield from cursor.accept(self.padding)
        ends = (self.padding + self.after_value, self.after_value, self.padding + self.after_call)
        if branches and all(map(is_free_text, branches)):  # Only such a value is known to be a string as it arrives.
            sink('"')
            if (yield from cursor.until(ends, lambda text: sink(escape(text)))) or not cursor.is_cut:
                sink('"')
            return
        text, end = yield from cursor.text_until(*ends)
        sink(_as_json(text, branches) if end or not cursor.is_cut else f'"{escape(text)}')

    def arguments_grammar(self, parameters: Parameters) -> Node:
        signatures = parameters.signatures()
        if signatures is None:
            key = nodes.regex(r"[A-Za-z0-9_.$-]+")
            value = nodes.tag(self.after_key + self.before_value, nodes.ANY_TEXT, self.after_value)
            return nodes.repeated([nodes.tag(self.before_key, nodes.sequence(key, value), self.line_end)], "")
        return nodes.either(
            *(
                nodes.members([(self._argument(member, parameters), member.is_required) for member in members], "")
                for members in signatures
            )
        )

    def _argument(self, member: Member, parameters: Parameters) -> Node:
        begin = self.before_key + member.key + self.after_key + self.before_value + self.padding
        branches = parameters.branches(member.schema)
        if any(map(is_free_text, branches)):
            return nodes.sequence(nodes.tag(begin, nodes.ANY_TEXT, self.after_value), nodes.literal(self.line_end))
        # A string with a pattern, format or length is written in quotes, where the grammar of JSON can enforce those.
        values = [nodes.literal(value) for branch in branches for value in listed_strings(branch)]
        values += [parameters.as_json_or_python(branch) for branch in branches if not listed_strings(branch)]
        return nodes.tag(begin, nodes.either(*values), self.padding + self.after_value + self.line_end)


def _accept_tag(cursor: Cursor, tag: str) -> Reading[bool]:
    """Models vary the whitespace around their tags."""
    yield from cursor.skip()
    return not tag.strip() or bool((yield from cursor.accept(tag.strip())))


def _as_json(text: str, branches: list[Schema]) -> str:
    """The value that the text spells in JSON or Python, unless the schema says that it is a string."""
    as_string = json.dumps(text, ensure_ascii=False)
    cursor, parts = Cursor(text.strip(), ended=True), list[str]()
    next(read_value(cursor, parts.append), None)
    try:
        value = orjson.loads("".join(parts))
    except ValueError:
        return as_string
    if not cursor.text or cursor.position < len(cursor.text) or any(text in listed_strings(b) for b in branches):
        return as_string
    declared = {str(branch.get("type")) for branch in branches}
    if isinstance(value, str):
        is_string = not cursor.text.startswith('"') or not branches or any(map(is_free_text, branches))
    else:
        is_string = "string" in declared and declared.isdisjoint(_TYPES.get(type(value), {"null"}))
    return as_string if is_string else "".join(parts)


QWEN3_CODER = XmlFormat(
    triggers=("<tool_call>", "<function="),  # Qwen3-Coder often leaves out the outer tag.
    trailers=("</function>", "</tool_call>"),
    tokens=("<tool_call>", "</tool_call>", "<function="),
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    before_key="<parameter=",
    after_key=">",
    padding="\n",
    after_value="</parameter>",
    after_call="</function>\n</tool_call>",
    separator="\n",
    example_arguments="<parameter=key>\nvalue\n</parameter>\n",
)
GLM45 = XmlFormat(
    triggers=("<tool_call>",),
    trailers=("</tool_call>",),
    tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_tokens=("<|observation|>",),
    before_name="<tool_call>",
    after_name="\n",
    before_key="<arg_key>",
    after_key="</arg_key>",
    before_value="\n<arg_value>",
    after_value="</arg_value>",
    after_call="</tool_call>",
    separator="\n",
    example_arguments="<arg_key>key</arg_key>\n<arg_value>value</arg_value>\n",
)
GLM47 = replace(
    GLM45,
    after_name="",
    before_value="<arg_value>",
    line_end="",
    separator="",
    example_arguments="<arg_key>key</arg_key><arg_value>value</arg_value>",
)
MINIMAX_M2 = XmlFormat(
    triggers=("<minimax:tool_call>",),
    leaders=('<invoke name="',),
    trailers=("</invoke>", "</minimax:tool_call>"),
    tokens=("<minimax:tool_call>", "</minimax:tool_call>", '<invoke name="'),
    opening="<minimax:tool_call>\n",
    before_name='<invoke name="',
    after_name='">\n',
    before_key='<parameter name="',
    after_key='">',
    after_value="</parameter>",
    after_call="</invoke>\n",
    closing="</minimax:tool_call>",
    example_arguments='<parameter name="key">value</parameter>\n',
)
