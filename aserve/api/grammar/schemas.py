"""Rewrites JSON schemas, as pydantic and zod write them, into what llguidance can enforce."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

Schema = dict[str, Any]

# fmt: off
_ENFORCED = frozenset({
    "$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum",
    "properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties",
    "items", "prefixItems", "additionalItems", "minItems", "maxItems",
    "pattern", "format", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
})
_UNENFORCEABLE = frozenset({
    "not", "if", "then", "else",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems",
})
# fmt: on
# These only describe a string's content, but llguidance takes them for rules.
_ANNOTATIONS = frozenset({"contentEncoding", "contentMediaType", "contentSchema"})
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLDERS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties")


def constraints_of(schema: Mapping[str, Any]) -> set[str]:
    """The keywords that restrict a value, unlike titles, descriptions and defaults."""
    return {keyword for keyword in schema if keyword in _ENFORCED or keyword in _UNENFORCEABLE}


def enforceable(schema: Schema, strict: bool) -> Schema:
    """An equivalent schema where one exists. The other rules stay if `strict`, so that compiling refuses them."""

    def rewrite(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewrite, node))
        if not isinstance(node, dict):
            return node
        node = {keyword: value for keyword, value in node.items() if keyword not in _ANNOTATIONS}
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        _spell_out_property_names(node, schema)
        _require_discriminator(node)
        if not strict:
            _loosen(node)
        for keyword in node.keys() & _HOLDERS_OF_SCHEMAS:
            node[keyword] = rewrite(node[keyword])
        for keyword in node.keys() & _MAPS_OF_SCHEMAS:
            if isinstance(node[keyword], dict):
                node[keyword] = {name: rewrite(value) for name, value in node[keyword].items()}
        return node

    return rewrite(schema)


def resolve(reference: str, root: Any) -> Any:
    """What a reference inside the schema points to, or None."""
    start, *steps = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _spell_out_property_names(node: Schema, root: Schema) -> None:
    """A map's keys are usually any string, one of an enum, or a pattern's matches. Each has an enforceable form."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and constraints_of(names) == {"$ref"}:
        names = resolve(str(names["$ref"]), root)
    if not isinstance(names, dict):
        return
    rules, values = constraints_of(names) - {"type"}, node.get("additionalProperties", True)
    is_map = not node.keys() & {"properties", "patternProperties"}
    if is_map and rules == {"enum"} and isinstance(names["enum"], list):
        node |= {"properties": dict.fromkeys(map(str, names["enum"]), values), "additionalProperties": False}
    elif is_map and rules == {"pattern"}:
        node |= {"patternProperties": {str(names["pattern"]): values}, "additionalProperties": False}
    elif rules:
        return
    del node["propertyNames"]


def _require_discriminator(node: Schema) -> None:
    """A tag that has a default is optional, so the branches overlap. With the tag written, exactly one matches."""
    discriminator, branches = node.get("discriminator"), node.get("oneOf")
    if isinstance(discriminator, dict) and isinstance(branches, list) and "anyOf" not in node:
        tagged = {"required": [discriminator.get("propertyName")]}
        node["anyOf"] = [{"allOf": [branch, tagged]} for branch in node.pop("oneOf")]


def _loosen(node: Schema) -> None:
    for keyword in node.keys() & _UNENFORCEABLE:
        del node[keyword]
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    # llguidance enforces these only in some forms: no lookaround in a pattern, no two patterns that overlap.
    if "pattern" in node and not _compiles({"type": "string", "pattern": node["pattern"]}):
        del node["pattern"]
    if isinstance(by_pattern := node.get("patternProperties"), dict) and not _compiles(_outline(node)):
        del node["patternProperties"]
        node["additionalProperties"] = {"anyOf": [*by_pattern.values(), node.get("additionalProperties", True)]}
    if node.keys() & {"minProperties", "maxProperties"} and not _compiles(_outline(node)):
        node.pop("minProperties", None)
        node.pop("maxProperties", None)


def _outline(node: Schema) -> Schema:
    """An object's rules for its keys, without those for its values."""
    outline = {keyword: node[keyword] for keyword in node.keys() & {"required", "minProperties", "maxProperties"}}
    for keyword in ("properties", "patternProperties"):
        if isinstance(node.get(keyword), dict):
            outline[keyword] = dict.fromkeys(node[keyword], True)
    return {"type": "object", **outline}


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
