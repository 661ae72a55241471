"""The fields that constrain the output, in OpenAI's, SGLang's and vLLM's spellings."""

from dataclasses import replace
from typing import Any

from aserve.api.grammar import GrammarSpec
from aserve.api.parsing.fields import Fields, to_json
from aserve.api.served_model import ServedModel
from aserve.api.types import GenerationOptions
from aserve.errors import RequestError

_GRAMMAR_FIELDS = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "ebnf",
    "structural_tag": "structural_tag",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "ebnf",
}
_SCHEMA_TUNING = dict.fromkeys(
    ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"), "tuning how a schema is read"
)
_STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "ebnf",
    "structural_tag": "structural_tag",
}


def read_grammar(fields: Fields, served: ServedModel) -> GrammarSpec | None:
    found: dict[str, GrammarSpec] = {}
    structured = fields.child("structured_outputs")
    structured.refuse(_SCHEMA_TUNING)
    for source, kinds in ((fields, _GRAMMAR_FIELDS), (structured, _STRUCTURED_OUTPUTS)):
        for name, kind in kinds.items():
            if source.get(name, "") not in ("", False):
                found[source.path(name)] = _grammar_spec(source, name, kind)
    if spec := _read_response_format(fields.child("response_format")):
        found["response_format"] = spec
    if len(found) > 1:
        raise RequestError(f"Only one constraint can apply, but the request has {' and '.join(found)}.")
    for name, spec in found.items():
        served.require_tokenizer(name)
        return spec
    return None


def _read_response_format(response_format: Fields) -> GrammarSpec | None:
    if not response_format.values:
        return None
    kind = response_format.choice("type", ("text", "json_object", "json_schema", "structural_tag", "json", "regex"))
    if kind == "structural_tag":
        return GrammarSpec("structural_tag", to_json("response_format", response_format.values))
    if kind == "json_schema":
        is_nested = response_format.get("json_schema") is not None
        return _read_schema(response_format.child("json_schema") if is_nested else response_format)
    if kind == "regex":
        response_format.require("value")
        return _grammar_spec(response_format, "value", "regex")
    if kind == "text":
        return None
    name = response_format.resolve_alias("value", "schema")  # huggingface_hub's spelling, and llama.cpp's.
    has_schema = response_format.get(name) is not None
    return _grammar_spec(response_format, name, "json_schema" if has_schema else "json_object")


def with_output_format(options: GenerationOptions, output_format: Fields) -> GenerationOptions:
    """For the APIs that have `response_format` under another name."""
    grammar = _read_response_format(output_format)
    if grammar and options.grammar:
        raise RequestError("Only one constraint can apply, but the request has an output format and another.")
    return replace(options, grammar=grammar or options.grammar)


def _read_schema(holder: Fields) -> GrammarSpec:
    holder.require("schema")
    return replace(_grammar_spec(holder, "schema", "json_schema"), strict=holder.flag("strict"))


def _grammar_spec(fields: Fields, name: str, kind: Any) -> GrammarSpec:
    if kind == "json_object":
        return GrammarSpec(kind, "")
    if kind == "choice":
        return GrammarSpec(kind, to_json(fields.path(name), fields.strings(name)))
    if kind in ("json_schema", "structural_tag") and isinstance(fields.get(name), dict):
        return GrammarSpec(kind, to_json(fields.path(name), fields.get(name)), strict=False)
    return GrammarSpec(kind, fields.string(name), strict=False)
