"""Anthropic's /v1/messages."""

from dataclasses import replace
from typing import Any

from aserve.api.dialects.events import named_event
from aserve.api.errors import anthropic_error
from aserve.api.parsing.constraints import with_output_format
from aserve.api.parsing.content import Images, join_parts, part_text, read_text
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import make_chat, thinking_kwargs
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_chat_options, read_model_name, read_rid
from aserve.api.parsing.tools import MAX_TOOLS, DeclaredTool
from aserve.api.replies.chat_turn import ChatTurn, Span
from aserve.api.replies.parsers import Tool, ToolOptions, parse_arguments
from aserve.api.served_model import ChatPrompt, ServedModel
from aserve.api.types import ApiRequest, Delta
from aserve.errors import RequestError
from aserve.tokenization.conversation import Conversation, Message, tool_call, tool_result

# For each kind of span: the type of its deltas, and the key of their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
# The types, less their dates, of the tools that run on Anthropic's servers. A request goes on without them.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "advisor")


class MessagesRequest(ApiRequest):
    def __init__(self, body: Fields, served: ServedModel) -> None:
        body.refuse(UNSUPPORTED)
        body.require("model", "max_tokens")
        conversation, tool_options = _read_chat(body)
        options = replace(read_chat_options(body, served), n=1, max_tokens_may_shrink=True)
        budget = body.child("thinking").integer("budget_tokens", options.thinking_budget, low=0)
        config = body.child("output_config")
        output_format = config.child("format") if config.get("format") else body.child("output_format")
        options = with_output_format(replace(options, thinking_budget=budget), output_format)
        self._model = read_model_name(body)
        self._turn = ChatTurn(served, read_rid(body, "msg_"), conversation, tool_options, options)
        self.inputs = [self._turn.input]
        self.stream = body.flag("stream")
        self._open_kind: str | None = None
        self._index = -1

    def serialize_response(self, deltas: list[Delta]) -> object:
        (delta,) = deltas
        blocks = [_block(span, span.text) for span in self._turn.read(delta)]
        return {
            **self._message(delta),
            "content": blocks,
            **self._stop(delta),
            "usage": _usage(delta, delta.completion_tokens),
        }

    def serialize_delta(self, delta: Delta) -> bytes:
        events = []
        if delta.is_first:
            events.append(named_event("message_start", message=self._message(delta)))
        for span in self._turn.read(delta):
            if span.kind != self._open_kind or span.name:
                events += self._close_block()
                self._open_kind, self._index = span.kind, self._index + 1
                events.append(named_event("content_block_start", index=self._index, content_block=_block(span, "")))
            if span.text:
                kind, key = _DELTAS[span.kind]
                events.append(
                    named_event("content_block_delta", index=self._index, delta={"type": kind, key: span.text})
                )
        if delta.finish:
            events += self._close_block()
            events.append(
                named_event("message_delta", delta=self._stop(delta), usage=_usage(delta, delta.completion_tokens))
            )
        return b"".join(events)

    def serialize_end(self) -> bytes:
        return named_event("message_stop")

    def serialize_error(self, error: Exception) -> bytes:
        return named_event("error", error=anthropic_error(error)["error"])

    def _close_block(self) -> list[bytes]:
        return [named_event("content_block_stop", index=self._index)] if self._open_kind else []

    def _message(self, delta: Delta) -> dict[str, Any]:
        return {
            "id": delta.sample.rid,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(delta, 0),
        }

    def _stop(self, delta: Delta) -> dict[str, str | None]:
        reason = self._turn.finish_reason(delta)
        matched = delta.finish.matched if delta.finish else None
        if reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if reason == "length" and delta.completion_tokens < (delta.sample.input.options.max_tokens or 0):
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        names = {"length": "max_tokens", "abort": "max_tokens", "tool_calls": "tool_use"}  # Anthropic has no abort.
        return {"stop_reason": names.get(str(reason), "end_turn"), "stop_sequence": None}


def read_prompt(body: Fields, served: ServedModel) -> ChatPrompt:
    return served.apply_chat_template(_read_chat(body)[0])


def count_tokens(prompt: str, served: ServedModel) -> object:
    (ids,) = served.require_tokenizer("Counting").encode_whole([prompt], add_special_tokens=False)
    return {"input_tokens": len(ids)}


def _usage(delta: Delta, output_tokens: int) -> dict[str, int]:
    """Anthropic counts the cached tokens apart from the other input tokens."""
    cached = delta.sample.prefill.cached_tokens
    return {
        "input_tokens": len(delta.sample.prompt) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _block(span: Span, text: str) -> dict[str, Any]:
    if span.kind == "content":
        return {"type": "text", "text": text}
    if span.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": span.call_id, "name": span.name, "input": parse_arguments(text)}


def _read_chat(body: Fields) -> tuple[Conversation, ToolOptions]:
    images: Images = {}
    messages = [message for given in body.children("messages") for message in _read_message(given, images)]
    if not messages:
        raise RequestError("messages must hold at least one message.")
    if system := read_text(body, "system", images):
        messages.insert(0, {"role": "system", "content": system})
    template_kwargs = dict(body.child("chat_template_kwargs").values)
    if thinking := body.child("thinking").string("type"):
        template_kwargs = thinking_kwargs(thinking != "disabled") | template_kwargs
    if effort := body.child("output_config").string("effort"):
        template_kwargs = {"reasoning_effort": effort} | template_kwargs
    declared = body.children("tools", MAX_TOOLS)
    tools = [_read_tool(tool) for tool in declared if not _is_hosted(tool)]
    tool_options = _read_tool_choice(body.child("tool_choice"))
    if tool_options.name and any(_is_hosted(tool) and tool.get("name") == tool_options.name for tool in declared):
        raise RequestError(f"tool_choice names {tool_options.name!r}, a hosted tool, which aserve cannot run.")
    return make_chat(messages, images, tools, tool_options, template_kwargs, continue_final_message=True)


def _read_message(given: Fields, images: Images) -> list[Message]:
    """One message for each tool result, then one for the rest."""
    role = given.choice("role", ("user", "assistant", "system"))
    given.require("content")
    if isinstance(given.get("content"), str):
        return [{"role": role, "content": given.get("content")}]
    results, texts = [], []
    message: Message = {"role": role}
    for block in given.children("content"):
        match block.string("type", "text"):
            case "tool_result":
                has_failed = block.flag("is_error") or block.string("status") == "failed"
                text = ("Error: " if has_failed else "") + read_text(block, "content", images)
                results.append(tool_result(block.string("tool_use_id", ""), text))
            case "tool_use":
                block.require("name")
                call = tool_call(block.string("id", ""), block.string("name"), block.child("input").values)
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + block.string("thinking", "")
            case "redacted_thinking":
                pass  # It is encrypted for Anthropic's own models.
            case _:
                texts.append(part_text(block, images))
    if results and not texts and len(message) == 1:
        return results
    return [*results, {**message, "content": join_parts(texts, images)}]


def _is_hosted(tool: Fields) -> bool:
    return tool.string("type", "custom").startswith(_HOSTED_TOOLS)


def _read_tool(tool: Fields) -> DeclaredTool:
    if (kind := tool.string("type", "custom")) != "custom":  # Only Anthropic's models know the schema of `bash`, say.
        raise RequestError(f"{tool.path('type')} is {kind!r}, and aserve supports only tools with an input_schema.")
    tool.require("name", "input_schema")
    function = {
        "name": tool.string("name"),
        "description": tool.string("description", ""),
        "parameters": tool.child("input_schema").values,
    }
    return DeclaredTool(function, Tool(function["name"], function["parameters"], tool.flag("strict")))


def _read_tool_choice(choice: Fields) -> ToolOptions:
    tool_options = ToolOptions(parallel=not choice.flag("disable_parallel_tool_use"))
    match choice.choice("type", ("auto", "any", "tool", "none"), "auto"):
        case "tool":
            choice.require("name")
            return replace(tool_options, name=choice.string("name"))
        case "any":
            return replace(tool_options, choice="required")
        case "none":
            return replace(tool_options, choice="none")
    return tool_options
