"""Reads OpenAI's tools and `tool_choice`. Chat nests their fields under the type's name, and Responses does not."""

from dataclasses import replace
from typing import Any, NamedTuple

from aserve.api.budgets import MAX_ENTRIES
from aserve.api.parsing.fields import Fields
from aserve.api.replies.parsers import Tool, ToolOptions

MAX_TOOLS = MAX_ENTRIES
TOOL_TYPES = ("function", "custom")
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class DeclaredTool(NamedTuple):
    function: dict[str, Any]  # What the chat template shows.
    tool: Tool


def read_tool(given: Fields) -> DeclaredTool:
    kind = given.choice("type", TOOL_TYPES, "function")
    fields = details_of(given, kind)
    name = read_name(fields)
    if kind == "function":
        fields.child("parameters")
        fields.string("description")
        strict = fields.flag("strict")
        function = {key: value for key, value in fields.values.items() if value is not None and key != "type"}
        return DeclaredTool(function, Tool(name, function.get("parameters"), strict))
    description, grammar = fields.string("description", ""), details_of(fields.child("format"), "grammar")
    tool = Tool(name, _CUSTOM_PARAMETERS, is_custom=True)
    if definition := grammar.string("definition"):
        syntax = grammar.choice("syntax", ("lark", "regex"), "lark")
        description += f"\nThe input must match this {syntax} grammar:\n{definition}"
        # llguidance cannot apply Lark inside a JSON string. Refusing it would stop Codex CLI, whose tools have it.
        if syntax == "regex":
            text = {"type": "string", "pattern": f"^(?:{definition})$"}
            tool = replace(tool, parameters={**_CUSTOM_PARAMETERS, "properties": {"input": text}}, strict=True)
    function = {"name": name, "description": description, "parameters": _CUSTOM_PARAMETERS}
    return DeclaredTool(function, tool)


def read_tool_choice(body: Fields) -> ToolOptions:
    """The options, as yet without their tools."""
    tool_options = ToolOptions(parallel=body.flag("parallel_tool_calls", True))
    if not isinstance(body.get("tool_choice"), dict):
        mode: Any = body.choice("tool_choice", ("auto", "none", "required"), "auto")
        return replace(tool_options, choice=mode)
    choice = body.child("tool_choice")
    kind = choice.choice("type", (*TOOL_TYPES, "allowed_tools"), "function")
    choice = details_of(choice, kind)
    if kind in TOOL_TYPES:
        return replace(tool_options, name=qualified_name(choice))
    listed = [tool for tool in choice.children("tools", MAX_TOOLS) if tool.get("type", "function") in TOOL_TYPES]
    allowed = [qualified_name(details_of(tool, tool.get("type", "function"))) for tool in listed]
    mode = choice.choice("mode", ("auto", "required"), "auto")
    return replace(tool_options, choice=mode, allowed=allowed)


def details_of(holder: Fields, kind: str) -> Fields:
    return holder if holder.get(kind) is None else holder.child(kind)


def read_name(fields: Fields) -> str:
    fields.require("name")
    if not fields.string("name"):
        raise fields.invalid("name", "a name")
    return fields.string("name")


def qualified_name(fields: Fields) -> str:
    return in_namespace(fields.string("namespace"), read_name(fields))


def in_namespace(namespace: str | None, name: str) -> str:
    """The one name under which the model knows a tool that is in a namespace."""
    return f"{namespace}__{name}" if namespace else name
