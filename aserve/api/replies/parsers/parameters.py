"""A tool's schema, taken apart for the formats that do not write their arguments as one JSON object."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.grammar.schemas import Schema, constraints_of, resolve
from aserve.api.replies.parsers.tools import Tool
from aserve.errors import RequestError

_ROOT = "#/$defs/parameters"  # Where references find the tool's schema, once a part of it stands alone.
_PYTHON_CONSTANTS = (("boolean", "True"), ("boolean", "False"), ("null", "None"))
_MAX_BRANCHES = 256  # References can multiply a small schema's unions without end.


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


class Parameters:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool

    @cached_property
    def schema(self) -> Schema:
        schema = {"type": "object", **(self._tool.parameters or {"properties": {}})}
        if schema["type"] != "object":
            raise RequestError(f"The parameters of tool {self._tool.name!r} must be a schema of type object.")
        if declared_members(schema) is not None:  # JSON Schema admits undeclared keys by default; a function does not.
            schema.setdefault("additionalProperties", False)
        return schema

    def as_json(self, schema: Any) -> Node:
        """The grammar of the schema, or of a part of it, in JSON."""
        if isinstance(schema, dict) and schema is not self.schema and '"$ref"' in json.dumps(schema):
            schema = {**_rebased(schema), "$defs": {"parameters": self._rebased_root}}
        return nodes.json_value(schema, self._tool.strict)

    def as_json_or_python(self, schema: Any) -> Node:
        """Some models are trained on Python's spelling of a constant that stands alone."""
        plain_types = [branch["type"] for branch in self.branches(schema) if constraints_of(branch) == {"type"}]
        constants = [word for kind, word in _PYTHON_CONSTANTS if kind in plain_types]
        return nodes.either(self.as_json(schema), *map(nodes.literal, constants))

    def signatures(self) -> list[list[Member]] | None:
        """The members of each object that the tool takes, or None if those do not describe it."""
        found = [declared_members(branch) for branch in self.branches(self.schema)]
        if None not in found:
            return [members for members in found if members is not None]
        if self._tool.strict and constraints_of(self.schema) != {"type"}:
            raise RequestError(
                f"The strict tool {self._tool.name!r} must list its properties, and set no other rule on the whole "
                "object, since this model does not write its calls in JSON."
            )
        return None

    def branches_of(self, key: str) -> list[Schema]:
        """What one argument may be. Empty if the tool does not declare it."""
        declared = (branch.get("properties") for branch in self.branches(self._tool.parameters))
        schemas = [properties[key] for properties in declared if isinstance(properties, dict) and key in properties]
        return self.branches({"anyOf": schemas}) if schemas else []

    def branches(self, schema: Any) -> list[Schema]:
        """The alternatives of a schema, with references followed and unions taken apart."""
        found: list[Schema] = []
        pending = [schema if isinstance(schema, dict) else {}]
        for _ in range(_MAX_BRANCHES):
            branch = pending.pop(0)
            if parts := list(self._parts(branch)):
                pending += parts
            else:
                found.append(branch)
            if not pending:
                break
        return found + pending

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        """One step of `branches`. Nothing, if the schema is simple or its parts cannot simply be merged."""
        for keyword in ("$ref", "anyOf", "oneOf", "allOf", "type"):
            value = schema.get(keyword)
            if keyword == "$ref":
                parts = [resolve(value, self._tool.parameters)] if isinstance(value, str) else []
            elif not isinstance(value, list) or len(value) > (1 if keyword == "allOf" else _MAX_BRANCHES):
                continue
            else:
                parts = [{"type": name} for name in value] if keyword == "type" else value
            rest = {name: item for name, item in schema.items() if name != keyword}
            if parts and all(isinstance(part, dict) and _agree(part, rest) for part in parts):
                yield from (rest | part for part in parts)
                return

    @cached_property
    def _rebased_root(self) -> Schema:
        return _rebased(self.schema)


def declared_members(schema: Schema) -> list[Member] | None:
    """The members of an object whose schema says nothing else."""
    declared, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list)):
        return None
    has_other_rules = constraints_of(schema) - {"type", "properties", "required", "additionalProperties"}
    is_map = not declared and schema.get("additionalProperties", False) is not False
    if has_other_rules or is_map or not all(isinstance(key, str) and key in declared for key in required):
        return None
    needed = set(required)
    return [Member(key, value, key in needed) for key, value in declared.items() if value is not False]


def is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and constraints_of(schema) == {"type"}


def listed_strings(schema: Schema) -> list[str]:
    """The values of a schema that is only a choice of strings."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_choice = isinstance(values, list) and constraints_of(schema) <= {"type", "const", "enum"}
    return values if is_choice and values and all(isinstance(value, str) for value in values) else []


def _agree(first: Schema, second: Schema) -> bool:
    return all(first[keyword] == second[keyword] for keyword in constraints_of(first) & second.keys())


def _rebased(schema: Schema) -> Schema:
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "{_ROOT}'))
