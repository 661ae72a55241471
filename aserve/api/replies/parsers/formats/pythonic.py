"""MiniCPM3's format: calls in Python's syntax, one on each line of a code block."""

from dataclasses import dataclass

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.replies.parsers.arguments import read_value
from aserve.api.replies.parsers.cursor import Reading
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat
from aserve.api.replies.parsers.parameters import Member, Parameters

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"


@dataclass(frozen=True, kw_only=True)
class PythonicFormat(ToolFormat):
    def read_call(self, site: CallSite) -> Reading[bool]:
        name = yield from site.cursor.word()
        if not (site.markers and self.names_a_tool(name, site) and (yield from site.cursor.sees("("))):
            return False
        site.writer.begin_call(name)
        yield from read_value(site.cursor, site.writer.arguments)
        return True

    def arguments_grammar(self, parameters: Parameters) -> Node:
        """Lists and dicts are forced in JSON, which differs from Python only in its three constants."""

        def keyword(member: Member) -> tuple[Node, bool]:
            return nodes.tag(f"{member.key}=", parameters.as_json_or_python(member.schema)), member.is_required

        signatures = parameters.signatures()
        if signatures is None:
            any_keyword = nodes.sequence(nodes.regex("[A-Za-z_][A-Za-z0-9_]*="), parameters.as_json({}))
            return nodes.tag("(", nodes.repeated([nodes.tag("", any_keyword)], ","), ")")
        calls = [nodes.members(list(map(keyword, members)), ",") for members in signatures]
        return nodes.tag("(", nodes.either(*calls), ")")


MINICPM3 = PythonicFormat(
    triggers=(_START,),
    leaders=("```python",),
    trailers=("```", _END),
    tokens=(_START, _END),
    opening=f"{_START}\n```python\n",
    separator="\n",
    closing=f"\n```\n{_END}",
    example_arguments='(key="value")',
)
