"""Builds the formats of a structural tag, in which the server writes its own grammars."""

import json
from collections.abc import Sequence
from typing import Any

from aserve.api.grammar.spec import MAX_GRAMMAR_CHARACTERS
from aserve.errors import RequestError

Node = dict[str, Any]

ANY_TEXT: Node = {"type": "any_text"}


def literal(text: str) -> Node:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Node:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Any, strict: bool) -> Node:
    return {"type": "json_schema", "json_schema": schema, "strict": strict}


def sequence(*elements: Node) -> Node:
    return {"type": "sequence", "elements": elements}


def either(*elements: Node) -> Node:
    return {"type": "or", "elements": elements}


def optional(content: Node) -> Node:
    return {"type": "optional", "content": content}


def tag(begin: str, content: Node, end: str = "") -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def repeated(tags: Sequence[Node], separator: str, at_least_one: bool = False, at_most_one: bool = False) -> Node:
    counts = {"at_least_one": at_least_one, "stop_after_first": at_most_one}
    return {"type": "tags_with_separator", "tags": tags, "separator": separator, **counts}


def members(elements: Sequence[tuple[Node, bool]], separator: str) -> Node:
    """The elements in their order, each with whether it is required, and a separator between those that appear."""
    return {"type": "members", "elements": elements, "separator": separator}


def triggered(tags: Sequence[Node], triggers: Sequence[str], at_most_one: bool) -> Node:
    """Free text, in which a trigger commits the model to one of the tags."""
    return {"type": "triggered_tags", "tags": tags, "triggers": triggers, "stop_after_first": at_most_one}


def serialize(node: Node) -> str:
    """Nodes share parts, so a small schema can make a huge text. Writing stops as soon as that shows."""
    chunks, size = [], 0
    for chunk in json.JSONEncoder().iterencode(node):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"The grammar of the tools exceeds the limit of {MAX_GRAMMAR_CHARACTERS} characters.")
    return "".join(chunks)
