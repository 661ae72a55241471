"""Decides, for a model and then for a request, how replies are parsed and which grammar they follow."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

from aserve.api.grammar import GrammarSpec
from aserve.api.replies.parsers import formats
from aserve.api.replies.parsers.formats import THINK_CLOSE, THINK_OPEN, ToolFormat
from aserve.api.replies.parsers.reply_parser import ReplyParser, Thinking
from aserve.errors import RequestError, StartError


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None  # A JSON schema.


@dataclass(frozen=True, slots=True)
class ToolOptions:
    """A request's tools, and what it asks of them."""

    tools: Sequence[Tool] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # Forces exactly one call, to this tool, whatever `choice` is.
    parallel: bool = True  # If false, the reply has at most one call.


@dataclass(frozen=True, slots=True)
class ReplySpec:
    grammar: GrammarSpec | None
    """Replaces the request's own grammar."""
    kept_tokens: frozenset[str]
    """Markers that the parser must see, though the tokenizer may count them as special."""
    make_parser: Callable[[], ReplyParser]
    """Makes the parser of one sample."""


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """How one model writes its replies. The two names are resolved: never `auto`."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    tool_format: ToolFormat | None = None

    @classmethod
    def choose(
        cls, template: str | None, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> Self:
        """Each name is a parser's, `none`, or `auto` or None to go by the template's text. Raises StartError."""
        template = template or ""
        tools = _resolve(
            "--tool-call-parser", tool_call_parser, formats.TOOL_CALL_PARSERS, formats.detect_tool_call_parser(template)
        )
        reasoning = _resolve(
            "--reasoning-parser", reasoning_parser, formats.REASONING_PARSERS, formats.detect_reasoning_parser(template)
        )
        fallback = None if tool_call_parser == "none" else formats.PLAIN_JSON
        return cls(tools, reasoning, formats.tool_format(tools, template) if tools else fallback)

    @property
    def has_plain_calls(self) -> bool:
        """Whether the prompt must explain how to call a tool, since the template's own way cannot be parsed."""
        return self.tool_format is formats.PLAIN_JSON

    def new_call_id(self) -> str:
        """An id that the model's template accepts when the call comes back in the history."""
        digits = secrets.token_hex(12)
        return digits[:9] if self.tool_format and self.tool_format.short_ids else f"call_{digits}"

    def for_request(
        self,
        prompt: str,
        tool_options: ToolOptions | None = None,
        grammar: GrammarSpec | None = None,
        *,
        separate_reasoning: bool = True,
        continued: str | None = None,
    ) -> ReplySpec:
        """How to constrain and parse the reply to a rendered prompt. Raises RequestError.

        `grammar` is the request's own. It binds the answer after any thinking block, unless the answer is a call.
        `continued` is the text of the assistant's turn that the prompt leaves open, if it leaves one.
        """
        tool_options = tool_options or ToolOptions()
        tools = _callable_tools(tool_options)
        forced = tool_options.name is not None or tool_options.choice == "required"
        parallel = tool_options.parallel and tool_options.name is None
        call_format = self.tool_format if tools else None
        if forced and call_format is None:  # A forced call is parsed even with --tool-call-parser none.
            call_format = formats.PLAIN_JSON
        thinking = self._thinking(prompt, continued)

        if call_format and forced:
            grammar = GrammarSpec(
                "structural_tag", json.dumps({"format": _tool_calls_format(call_format, tools, parallel)})
            )
        elif call_format and grammar:
            grammar = replace(grammar, alternative=json.dumps(_tool_calls_format(call_format, tools, parallel)))
        if grammar and thinking != "none" and not _describes_thinking(grammar, forced):
            grammar = replace(grammar, prelude=json.dumps(_thinking_block(thinking)))

        kept = (call_format.tokens if call_format else ()) + ((THINK_OPEN, THINK_CLOSE) if thinking != "none" else ())
        names = frozenset(tool.name for tool in tools)
        parser = partial(ReplyParser, thinking, separate_reasoning, call_format, names, parallel)
        return ReplySpec(grammar, frozenset(kept), parser)

    def _thinking(self, prompt: str, continued: str | None) -> Thinking:
        if self.reasoning_parser is None:
            return "none"
        if continued:
            return "open" if continued.rfind(THINK_OPEN) > continued.rfind(THINK_CLOSE) else "none"
        # Only the prompt's end counts: the messages may hold these tags too.
        ending = prompt[-64:].rstrip()
        if ending.endswith(THINK_CLOSE):
            return "none"
        return "open" if ending.endswith(THINK_OPEN) or self.reasoning_parser in formats.ALWAYS_THINKING else "optional"


def _resolve(flag: str, name: str | None, known: Sequence[str], detected: str | None) -> str | None:
    if name in (None, "auto"):
        return detected
    if name == "none":
        return None
    for candidate in known:  # vLLM spells them deepseek_r1, deepseek_v3 and llama3_json.
        if candidate.replace("-", "") == re.sub("_json$|[-_]", "", str(name)):
            return candidate
    raise StartError(f"{flag} must be auto, none or one of {', '.join(known)}, not {name!r}.")


def _callable_tools(tool_options: ToolOptions) -> Sequence[Tool]:
    if tool_options.name is not None:
        if named := [tool for tool in tool_options.tools if tool.name == tool_options.name]:
            return named[:1]
        raise RequestError(f"tool_choice names {tool_options.name!r}, which is not one of the tools.")
    if tool_options.choice == "required" and not tool_options.tools:
        raise RequestError("tool_choice requires a call, but no tools are given.")
    return () if tool_options.choice == "none" else tool_options.tools


def _describes_thinking(grammar: GrammarSpec, forced: bool) -> bool:
    """Whether the request's grammar describes the thinking block itself."""
    return not forced and grammar.kind not in ("json_schema", "choice") and THINK_CLOSE in grammar.text


def _thinking_block(thinking: Thinking) -> dict[str, Any]:
    begin = "" if thinking == "open" else THINK_OPEN
    thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": THINK_CLOSE}
    block = {"type": "sequence", "elements": [thought, {"type": "regex", "pattern": r"\n{0,2}"}]}
    return block if thinking == "open" else {"type": "optional", "content": block}


def _tool_calls_format(call_format: ToolFormat, tools: Sequence[Tool], parallel: bool) -> dict[str, Any]:
    tags = [
        {
            "type": "tag",
            "begin": call_format.before_name + json.dumps(tool.name, ensure_ascii=False)[1:-1] + call_format.after_name,
            "content": {"type": "json_schema", "json_schema": _arguments_schema(tool)},
            "end": call_format.after_call,
        }
        for tool in tools
    ]
    calls = {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": call_format.separator,
        "at_least_one": True,
        "stop_after_first": not parallel,
    }
    return {"type": "tag", "begin": call_format.opening, "content": calls, "end": call_format.closing}


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise RequestError(f"The parameters of tool {tool.name!r} must be a schema of type object.")
    # JSON Schema admits undeclared keys by default, but a function does not.
    declared, required = schema.get("properties"), schema.get("required", [])
    is_flat = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    requires_only_declared = (
        isinstance(declared, dict) and isinstance(required, list) and all(str(key) in declared for key in required)
    )
    if is_flat and requires_only_declared:
        schema.setdefault("additionalProperties", False)
    return schema
