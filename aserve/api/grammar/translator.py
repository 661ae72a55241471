"""Translates a `GrammarSpec` into llguidance's input."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from aserve.api.grammar.schemas import enforceable
from aserve.api.grammar.spec import GrammarSpec
from aserve.api.grammar.vocabulary import Vocabulary

_MAX_GBNF_CHARACTERS = 1 << 16  # llguidance converts GBNF in Python, in time quadratic in the number of rules.
# llguidance's time and memory grow with the square of the number of parts in a row that may be empty: `a?` 10,000 times
# takes 200 MiB, and 20,000 times 800 MiB. Its own limits miss that, and --grammar-timeout cannot interrupt it.
_OPTIONAL_PART = re.compile(
    r"""
      [?*]   # a? and a*
    | \{0,   # a{0,3}
    | \|\)   # (a|)
    | \(\|   # (|a)
    """,
    re.VERBOSE,
)
_MAX_OPTIONAL_PARTS = 10_000
_JSON_OPTIONS = {
    # One space or one indented line break at a time, so that a model cannot pad for ever.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "coerce_one_of": True,
    # Turns what llguidance cannot enforce into warnings, which the compiler sorts into harmless and not.
    "lenient": True,
}


class GrammarTranslator:
    """Writes llguidance's input: one Lark grammar that arranges markers and free text around sub-grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: list[dict[str, Any]] = []
        self._gbnf_characters = 0
        self._optional_parts = 0

    def translate(self, spec: GrammarSpec) -> str:
        start = self._body(spec)
        if spec.header:
            start = f"{self._literal(spec.header)} {start}"
        if spec.alternative:
            start = f"({start} | {self._format(json.loads(spec.alternative))})"
        if spec.prelude:
            start = f"{self._format(json.loads(spec.prelude))} {start}"
        if len(self._parts) == 1 and start.startswith("@") and " " not in start:
            return json.dumps({"grammars": self._parts}, allow_nan=False)
        outer = {"name": "outer", "lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [outer, *self._parts]}, allow_nan=False)

    def _body(self, spec: GrammarSpec) -> str:
        match spec.kind:
            case "json_schema":
                return self._schema(json.loads(spec.text), spec.strict)
            case "json_object":
                return self._schema({"type": "object"})
            case "regex":
                return self._regex(spec.text)
            case "ebnf":
                return self._ebnf(spec.text)
            case "lark":
                self._count_optional_parts(spec.text)
                return self._part(lark_grammar=spec.text)
            case "choice":
                choices = json.loads(spec.text)
                if not isinstance(choices, list) or not choices or not all(isinstance(c, str) for c in choices):
                    raise ValueError("it must be a list of at least one string")
                return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, choices))}")
            case "structural_tag":
                return self._format(_as_format(json.loads(spec.text)))

    def _format(self, node: Any) -> str:
        """One element of a structural tag, as a Lark expression."""
        if not isinstance(node, dict):
            raise ValueError("each format must be an object")
        match node.get("type", "tag"):
            case "const_string":
                return self._literal(node["value"])
            case "json_schema":
                return self._schema(node["json_schema"], node.get("strict", True))
            case "regex":
                return self._regex(node["pattern"])
            case "grammar":
                return self._ebnf(node["grammar"])
            case "any_text" if not node.get("excludes"):
                return "TEXT"
            case "sequence":
                return self._rule(" ".join(map(self._format, node["elements"])))
            case "or":
                return self._either(self._format, node["elements"])
            case "optional":
                return self._rule(f"({self._format(node['content'])})?")
            case "tag":
                return self._tag(node)
            case "tags_with_separator":
                tag = self._either(self._tag, node["tags"])
                more = "" if node.get("stop_after_first") else f"({self._literal(node['separator'])} {tag})*"
                return self._rule(f"({tag} {more}){'' if node.get('at_least_one') else '?'}")
            case "members":
                return self._members(node["elements"], self._literal(node["separator"]))
            case "triggered_tags":
                return self._triggered_tags(node)
            case other:
                raise ValueError(f"the format {other!r} is not supported in this form")

    def _tag(self, tag: dict[str, Any], already_read: str = "") -> str:
        begin = self._literal(tag["begin"].removeprefix(already_read))
        ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
        content = self._format(tag["content"])
        if content == "TEXT" and all(ends):
            return self._rule(f"{begin} {self._either(self._text_until, ends)}")
        return self._rule(f"{begin} {content} {self._either(self._literal, ends)}")

    def _members(self, elements: list[tuple[Any, bool]], separator: str) -> str:
        """Built from the last element back, with one rule for what may come first and one for what may follow."""
        first = following = '""'
        for element, is_required in reversed(elements):
            member = self._format(element)
            first = self._rule(f"{member} {following}" + ("" if is_required else f" | {first}"))
            following = self._rule(f"({separator} {member}){'' if is_required else '?'} {following}")
        return first

    def _triggered_tags(self, node: dict[str, Any]) -> str:
        """Free text, in which a trigger commits the model to one of the tags that begin with it."""
        tags, triggers = node["tags"], node["triggers"]
        if not all(triggers) or not all(tag["begin"].startswith(tuple(triggers)) for tag in tags):
            raise ValueError("every tag must begin with one of the triggers")

        def after_text(trigger: str) -> str:
            matching = [tag for tag in tags if tag["begin"].startswith(trigger)]
            return f"{self._text_until(trigger)} {self._either(lambda tag: self._tag(tag, trigger), matching)}"

        first = self._either(self._tag, tags) if node.get("at_least_one") else ""
        if node.get("stop_after_first"):
            return first or self._rule(f"{self._either(after_text, triggers)} | TEXT")
        return self._rule(f"{first} {self._either(after_text, triggers)}* TEXT")

    def _text_until(self, marker: str) -> str:
        """Any text up to and including a marker, whether the model spells that out or has tokens for it."""
        spelled = self._rule(f"TEXT {_quote(marker)}", "[lazy]")
        lead, *rest = self._vocabulary.markers.split(marker)
        return self._rule(f"{spelled} | TEXT {self._literal(''.join(rest))}") if rest and not lead.strip() else spelled

    def _literal(self, text: str) -> str:
        ids = self._vocabulary.marker_ids
        parts = [f"<[{ids[p]}]>" if p in ids else _quote(p) for p in self._vocabulary.markers.split(text) if p]
        return " ".join(parts) or '""'

    def _schema(self, schema: Any, strict: bool = True) -> str:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object")
        for pattern in _patterns_in(schema):
            self._count_optional_parts(pattern)
        return self._part(json_schema={**enforceable(schema, strict), "x-guidance": _JSON_OPTIONS})

    def _regex(self, pattern: str) -> str:
        self._count_optional_parts(pattern)
        return self._part(lark_grammar=f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""')

    def _ebnf(self, text: str) -> str:
        self._gbnf_characters += len(text)
        if self._gbnf_characters > _MAX_GBNF_CHARACTERS:
            raise ValueError(f"it holds more than the limit of {_MAX_GBNF_CHARACTERS} characters of EBNF")
        self._count_optional_parts(text)
        return self._part(lark_grammar=any_to_lark(text))

    def _count_optional_parts(self, source: str) -> None:
        self._optional_parts += len(_OPTIONAL_PART.findall(source))
        if self._optional_parts > _MAX_OPTIONAL_PARTS:
            raise ValueError(f"it has over {_MAX_OPTIONAL_PARTS} optional parts, such as ? and *")

    def _either(self, write: Callable[[Any], str], options: list[Any]) -> str:
        if not isinstance(options, list) or not options:
            raise ValueError("a list of tags, triggers or elements is empty")
        return self._rule(" | ".join(map(write, options)))

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _part(self, **grammar: Any) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **grammar})
        return f"@{name}"


def _patterns_in(schema: dict[str, Any]) -> Iterator[str]:
    nodes: list[Any] = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            nodes += node.values()
            if isinstance(pattern := node.get("pattern"), str):
                yield pattern
            if isinstance(by_pattern := node.get("patternProperties"), dict):
                yield from by_pattern


def _as_format(tag: Any) -> Any:
    """A structural tag holds either a format, or the older lists of structures and triggers."""
    if not isinstance(tag, dict):
        raise ValueError("it must be an object")
    if "format" in tag:
        return tag["format"]
    tags = [
        {"begin": s["begin"], "content": {"type": "json_schema", "json_schema": s.get("schema", {})}, "end": s["end"]}
        for s in tag["structures"]
    ]
    return {"type": "triggered_tags", "tags": tags, "triggers": tag["triggers"]}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
