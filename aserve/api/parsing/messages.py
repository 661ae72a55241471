"""Reads messages and tools in OpenAI's form, which is also the form of chat templates."""

from dataclasses import replace
from typing import Any

import orjson

from aserve.api.parsing.fields import Fields
from aserve.api.replies.parsers import Tool, ToolOptions
from aserve.errors import RequestError
from aserve.tokenization.conversation import Conversation

MAX_TOOLS = 1024
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversation(body: Fields) -> Conversation:
    messages = [_read_message(message) for message in body.children("messages")]
    if not messages:
        raise RequestError("messages must hold at least one message.")
    template_kwargs = dict(body.child("chat_template_kwargs").values)
    if effort := body.string("reasoning_effort") or body.child("reasoning").string("effort"):
        template_kwargs = {"reasoning_effort": effort} | thinking_kwargs(effort != "none") | template_kwargs
    continue_final_message = body.flag("continue_final_message") and messages[-1]["role"] == "assistant"
    tools = [_read_tool(tool) for tool in body.children("tools", MAX_TOOLS)]
    shown = [] if body.get("tool_choice") == "none" else tools
    return Conversation(
        messages, shown, template_kwargs, continue_final_message, body.flag("add_generation_prompt", True)
    )


def read_tool_options(body: Fields, conversation: Conversation) -> ToolOptions:
    tool_options = ToolOptions(tools_of(conversation), parallel=body.flag("parallel_tool_calls", True))
    if isinstance(body.get("tool_choice"), dict):
        function = body.child("tool_choice").child("function")
        function.require("name")
        return replace(tool_options, name=function.string("name"))
    choice: Any = body.choice("tool_choice", ("auto", "none", "required"), "auto")
    return replace(tool_options, choice=choice)


def tools_of(conversation: Conversation) -> list[Tool]:
    return [Tool(tool["function"]["name"], tool["function"].get("parameters")) for tool in conversation.tools]


def thinking_kwargs(on: bool) -> dict[str, bool]:
    """The template variable, in Qwen's spelling and in DeepSeek's."""
    return {"enable_thinking": on, "thinking": on}


def read_text(holder: Fields, name: str) -> str:
    """A string, a list of text parts, or nothing."""
    content = holder.get(name, "")
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise holder.invalid(name, "a string or a list of parts")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return "\n".join(part_text(Fields(part, f"{holder.path(name)}[{index}]")) for index, part in enumerate(parts))


def part_text(part: Fields) -> str:
    kind = part.string("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(f"{part.path('type')} is {kind!r}, and aserve supports only text.")
    name = "refusal" if kind == "refusal" else "text"
    part.require(name)
    return part.string(name)


def _read_message(given: Fields) -> dict[str, Any]:
    given.refuse({"audio": "audio", "function_call": "the older form of tool calls"})
    message: dict[str, Any] = {"role": given.choice("role", _ROLES), "content": read_text(given, "content")}
    if message["role"] == "user":
        given.require("content")
    for name in ("name", "tool_call_id"):
        if value := given.string(name):
            message[name] = value
    if reasoning := given.string(given.resolve_alias("reasoning_content", "reasoning")):
        message["reasoning_content"] = reasoning
    if calls := given.children("tool_calls"):  # Templates test whether the key is present.
        message["tool_calls"] = [_parse_request(call) for call in calls]
    return message


def _parse_request(call: Fields) -> dict[str, Any]:
    function = call.child("function")
    function.require("name")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        try:
            arguments = orjson.loads(arguments.strip() or "{}")
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        raise function.invalid("arguments", "a JSON object, or the text of one")
    named = {"name": function.string("name"), "arguments": arguments}
    return {"id": call.string("id", ""), "type": "function", "function": named}


def _read_tool(tool: Fields) -> dict[str, Any]:
    tool.choice("type", ("function",), "function")
    function = tool.child("function")
    function.require("name")
    function.child("parameters")
    if not function.string("name"):
        raise function.invalid("name", "a name")
    described = {name: value for name, value in function.values.items() if value is not None}
    return {"type": "function", "function": described}
