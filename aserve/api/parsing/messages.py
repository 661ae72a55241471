"""Reads OpenAI's chat messages, and makes a conversation of any dialect's messages and tools."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aserve.api.parsing.content import Images, read_text
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.tools import MAX_TOOLS, DeclaredTool, details_of, qualified_name, read_tool, read_tool_choice
from aserve.api.replies.parsers import ToolOptions, parse_arguments
from aserve.errors import RequestError
from aserve.tokenization.conversation import Conversation, Message, tool_call

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Claude Code begins its system prompt with this line. It differs in every request, so no prefix would be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_chat(body: Fields) -> tuple[Conversation, ToolOptions]:
    images: Images = {}
    messages = [_read_message(message, images) for message in body.children("messages")]
    if not messages:
        raise RequestError("messages must hold at least one message.")
    return make_chat(
        messages,
        images,
        tools=[read_tool(tool) for tool in body.children("tools", MAX_TOOLS)],
        tool_options=read_tool_choice(body),
        template_kwargs=read_template_kwargs(body),
        continue_final_message=body.flag("continue_final_message"),
        add_generation_prompt=body.flag("add_generation_prompt", True),
    )


def make_chat(
    messages: list[Message],
    images: Images,
    tools: list[DeclaredTool],
    tool_options: ToolOptions,
    template_kwargs: Mapping[str, Any],
    continue_final_message: bool = False,
    add_generation_prompt: bool = True,
) -> tuple[Conversation, ToolOptions]:
    first, *rest = messages
    if first["role"] == "system" and _BILLING_HEADER.match(first["content"]):
        content = _BILLING_HEADER.sub("", first["content"])
        messages = [{**first, "content": content}, *rest] if content or not rest else rest
    shown = [] if tool_options.choice == "none" else [{"type": "function", "function": tool.function} for tool in tools]
    can_continue = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    is_continued = continue_final_message and can_continue
    conversation = Conversation(messages, shown, template_kwargs, is_continued, add_generation_prompt, images)
    return conversation, replace(tool_options, tools=[tool.tool for tool in tools])


def read_template_kwargs(body: Fields) -> dict[str, Any]:
    template_kwargs = dict(body.child("chat_template_kwargs").values)
    if effort := body.string("reasoning_effort") or body.child("reasoning").string("effort"):
        return {"reasoning_effort": effort} | thinking_kwargs(effort != "none") | template_kwargs
    return template_kwargs


def thinking_kwargs(on: bool) -> dict[str, bool]:
    """The template variable, in Qwen's spelling and in DeepSeek's."""
    return {"enable_thinking": on, "thinking": on}


def read_call(call_id: str, fields: Fields, is_custom: bool) -> dict[str, Any]:
    """A reply that was cut holds a call's arguments only in part, and must still be good as history."""
    arguments = {"input": fields.string("input", "")} if is_custom else fields.get("arguments", {})
    if not isinstance(arguments, str | dict):
        raise fields.invalid("arguments", "a JSON object, or the text of one")
    parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    return tool_call(call_id, qualified_name(fields), parsed)


def _read_message(given: Fields, images: Images) -> Message:
    given.refuse({"audio": "audio"})
    role = given.choice("role", _ROLES)
    if role == "user":
        given.require("content")
    content = read_text(given, "content", images) or given.string("refusal", "")
    message: Message = {"role": "tool" if role == "function" else role, "content": content}
    for name in ("name", "tool_call_id"):
        if value := given.string(name):
            message[name] = value
    if reasoning := given.string(given.resolve_alias("reasoning_content", "reasoning")):
        message["reasoning_content"] = reasoning
    calls = []
    for call in given.children("tool_calls"):
        kind = "custom" if call.get("type") == "custom" else "function"
        calls.append(read_call(call.string("id", ""), details_of(call, kind), kind == "custom"))
    if given.get("function_call"):  # The older form of a call, whose result has the role `function`.
        calls.append(read_call("", given.child("function_call"), is_custom=False))
    if calls:  # Templates test whether the key is present.
        message["tool_calls"] = calls
    return message
