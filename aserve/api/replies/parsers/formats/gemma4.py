"""Gemma 4's format: `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:42}<tool_call|>`."""

import json
import re
from dataclasses import dataclass
from typing import Any

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.grammar.schemas import constraints_of
from aserve.api.replies.parsers.arguments import RAW_QUOTE, read_value
from aserve.api.replies.parsers.cursor import Reading
from aserve.api.replies.parsers.formats.base import CallSite, ToolFormat
from aserve.api.replies.parsers.parameters import Parameters, Schema, declared_members, is_free_text, listed_strings

_MAX_DEPTH = 6  # A schema may refer to itself.
_BARE_KEY = r"[A-Za-z_][A-Za-z0-9_.-]*"


@dataclass(frozen=True, kw_only=True)
class Gemma4Format(ToolFormat):
    def read_call(self, site: CallSite) -> Reading[bool]:
        name = yield from site.cursor.word()
        if not (self.names_a_tool(name, site) and site.markers and (yield from site.cursor.sees("{"))):
            return False
        site.writer.begin_call(name)
        yield from read_value(site.cursor, site.writer.arguments)
        return True

    def arguments_grammar(self, parameters: Parameters) -> Node:
        return _ValueGrammar(parameters).of(parameters.schema, 0)


class _ValueGrammar:
    """Spells a value in Gemma's way. A part with rules that this cannot enforce is in JSON, which is read as well."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._built: dict[tuple[str, int], Node] = {}  # References would otherwise make the work exponential.

    def of(self, schema: Any, depth: int) -> Node:
        key = (json.dumps(schema), depth)
        if key not in self._built:
            self._built[key] = nodes.either(*(self._branch(b, depth) for b in self._parameters.branches(schema)))
        return self._built[key]

    def _branch(self, schema: Schema, depth: int) -> Node:
        if is_free_text(schema):
            return nodes.tag(RAW_QUOTE, nodes.ANY_TEXT, RAW_QUOTE)
        if strings := listed_strings(schema):
            return nodes.tag(RAW_QUOTE, nodes.either(*map(nodes.literal, strings)), RAW_QUOTE)
        native = self._container(schema, depth + 1) if depth < _MAX_DEPTH else None
        return native or self._parameters.as_json(schema)

    def _container(self, schema: Schema, depth: int) -> Node | None:
        kind, rules = schema.get("type"), constraints_of(schema) - {"type"}
        if kind == "array" and rules <= {"items", "minItems"} and schema.get("minItems", 0) in (0, 1):
            if isinstance(item_schema := schema.get("items", {}), dict):
                item = nodes.tag("", self.of(item_schema, depth))
                return nodes.tag("[", nodes.repeated([item], ",", at_least_one=schema.get("minItems") == 1), "]")
        elif kind == "object" and (members := declared_members(schema)) is not None:
            if all(re.fullmatch(_BARE_KEY, member.key) for member in members):
                ordered = sorted(members, key=lambda member: member.key.lower())  # As the chat template writes them.
                pairs = [(nodes.tag(f"{m.key}:", self.of(m.schema, depth)), m.is_required) for m in ordered]
                return nodes.tag("{", nodes.members(pairs, ","), "}")
        elif kind == "object" and not rules:
            value = nodes.either(self.of({"type": "string"}, depth), self._parameters.as_json({}))
            pair = nodes.tag("", nodes.sequence(nodes.regex(f"{_BARE_KEY}:"), value))
            return nodes.tag("{", nodes.repeated([pair], ","), "}")
        return None


GEMMA4 = Gemma4Format(
    triggers=("<|tool_call>",),
    leaders=("call:",),
    trailers=("<tool_call|>",),
    tokens=("<|tool_call>", "<tool_call|>", RAW_QUOTE),
    stop_tokens=("<|tool_response>",),
    before_name="<|tool_call>call:",
    after_call="<tool_call|>",
    example_arguments=f"{{key:{RAW_QUOTE}value{RAW_QUOTE}}}",
)
