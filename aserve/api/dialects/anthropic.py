"""Anthropic's /v1/messages."""

from dataclasses import replace
from typing import Any

import orjson

from aserve.api.parsing.constraints import read_schema
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import MAX_TOOLS, part_text, read_text, thinking_kwargs, tools_of
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_model_name, read_options, read_rid
from aserve.api.replies.chat_turn import ChatTurn, Span
from aserve.api.replies.parsers import ToolOptions
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, Delta
from aserve.errors import RequestError
from aserve.tokenization.conversation import Conversation

# For each kind of span: the type of its deltas, and the key of their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class MessagesRequest(ApiRequest):
    def __init__(self, body: Fields, served: ServedModel) -> None:
        body.refuse(UNSUPPORTED)
        body.require("model", "max_tokens")
        conversation = _read_conversation(body)
        options = replace(read_options(body, served, None, served.chat_defaults), n=1)
        config = body.child("output_config")
        output_format = config.child("format") if config.get("format") else body.child("output_format")
        if output_format.values:
            if options.grammar:
                raise RequestError("Only one constraint can apply, but the request has an output format and another.")
            options = replace(options, grammar=read_schema(output_format))
        self._model = read_model_name(body)
        self._turn = ChatTurn(
            served, read_rid(body, "msg_"), conversation, _read_tool_options(body, conversation), options
        )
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
            events.append(_event("message_start", message=self._message(delta)))
        for span in self._turn.read(delta):
            if span.kind != self._open_kind or span.name:
                events += self._close_block()
                self._open_kind, self._index = span.kind, self._index + 1
                events.append(_event("content_block_start", index=self._index, content_block=_block(span, "")))
            if span.text:
                kind, key = _DELTAS[span.kind]
                events.append(_event("content_block_delta", index=self._index, delta={"type": kind, key: span.text}))
        if delta.finish:
            events += self._close_block()
            events.append(
                _event("message_delta", delta=self._stop(delta), usage=_usage(delta, delta.completion_tokens))
            )
        return b"".join(events)

    def serialize_end(self) -> bytes:
        return _event("message_stop")

    def _close_block(self) -> list[bytes]:
        return [_event("content_block_stop", index=self._index)] if self._open_kind else []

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
        names = {"length": "max_tokens", "tool_calls": "tool_use", "abort": "abort"}
        return {"stop_reason": names.get(str(reason), "end_turn"), "stop_sequence": None}


def count_tokens(body: Fields, served: ServedModel) -> object:
    prompt = served.apply_chat_template(_read_conversation(body))
    (ids,) = served.require_tokenizer("Counting").encode_whole([prompt], add_special_tokens=False)
    return {"input_tokens": len(ids)}


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))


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
    try:
        arguments = orjson.loads(text)
    except ValueError:  # The block has only begun, or the model did not complete it.
        arguments = {}
    return {"type": "tool_use", "id": span.call_id, "name": span.name, "input": arguments}


def _read_conversation(body: Fields) -> Conversation:
    messages = [message for given in body.children("messages") for message in _read_message(given)]
    if not messages:
        raise RequestError("messages must hold at least one message.")
    if system := read_text(body, "system"):
        messages.insert(0, {"role": "system", "content": system})
    template_kwargs = dict(body.child("chat_template_kwargs").values)
    if thinking := body.child("thinking").string("type"):
        template_kwargs = thinking_kwargs(thinking != "disabled") | template_kwargs
    tools = [_read_tool(tool) for tool in body.children("tools", MAX_TOOLS)]
    if body.child("tool_choice").get("type") == "none":
        tools = []
    last = messages[-1]
    is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
    if is_prefilled and not last["content"] and len(messages) > 1:
        return Conversation(messages[:-1], tools, template_kwargs)
    return Conversation(messages, tools, template_kwargs, continue_final_message=is_prefilled)


def _read_message(given: Fields) -> list[dict[str, Any]]:
    """One message for each tool result, then one for the rest."""
    role = given.choice("role", ("user", "assistant", "system"))
    given.require("content")
    if isinstance(given.get("content"), str):
        return [{"role": role, "content": given.get("content")}]
    results, texts = [], []
    message: dict[str, Any] = {"role": role}
    for block in given.children("content"):
        match block.string("type"):
            case "tool_result":
                text = ("Error: " if block.flag("is_error") else "") + read_text(block, "content")
                results.append({"role": "tool", "tool_call_id": block.string("tool_use_id", ""), "content": text})
            case "tool_use":
                block.require("name")
                function = {"name": block.string("name"), "arguments": block.child("input").values}
                call = {"id": block.string("id", ""), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + block.string("thinking", "")
            case "redacted_thinking":
                pass  # It is encrypted for Anthropic's own models.
            case _:
                texts.append(part_text(block))
    if results and not texts and len(message) == 1:
        return results
    return [*results, {**message, "content": "\n".join(texts)}]


def _read_tool(tool: Fields) -> dict[str, Any]:
    if (kind := tool.string("type", "custom")) != "custom":
        raise RequestError(f"{tool.path('type')} is {kind!r}, and aserve supports only tools with an input_schema.")
    tool.require("name", "input_schema")
    function = {
        "name": tool.string("name"),
        "description": tool.string("description", ""),
        "parameters": tool.child("input_schema").values,
    }
    return {"type": "function", "function": function}


def _read_tool_options(body: Fields, conversation: Conversation) -> ToolOptions:
    choice = body.child("tool_choice")
    tool_options = ToolOptions(tools_of(conversation), parallel=not choice.flag("disable_parallel_tool_use"))
    match choice.choice("type", ("auto", "any", "tool", "none"), "auto"):
        case "tool":
            choice.require("name")
            return replace(tool_options, name=choice.string("name"))
        case "any":
            return replace(tool_options, choice="required")
    return tool_options
