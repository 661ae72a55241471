"""One request to /v1/responses, and the response object and events that answer it."""

import itertools
import os
import time
from dataclasses import replace
from functools import cache
from typing import Any

import orjson

from aserve.api.dialects.events import named_event
from aserve.api.dialects.openai import read_model
from aserve.api.dialects.responses.items import read_messages, read_tools
from aserve.api.dialects.responses.output import Event, Item, OutputBuilder, response_id_of
from aserve.api.dialects.responses.store import ResponseStore, StoredResponse
from aserve.api.dialects.responses.truncation import truncated
from aserve.api.errors import NotFound, openai_error
from aserve.api.parsing.constraints import with_output_format
from aserve.api.parsing.content import Images
from aserve.api.parsing.fields import Fields, to_json
from aserve.api.parsing.messages import make_chat, read_template_kwargs
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_chat_options
from aserve.api.parsing.tools import TOOL_TYPES, read_tool_choice
from aserve.api.replies.chat_turn import ChatTurn, Span
from aserve.api.replies.parsers import ToolOptions
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, Delta, GenerationOptions
from aserve.errors import RequestError

_UNSUPPORTED = UNSUPPORTED | {
    "background": "background responses",
    "conversation": "stored conversations (use previous_response_id)",
    "prompt": "stored prompts",
    "context_management": "compacting a context",
    "moderation": "moderation",
    "rid": "choosing a response's id",
}
# The fields that a response repeats, with their defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
    "user": None,
}


class ResponseRequest(ApiRequest):
    def __init__(
        self, body: Fields, served: ServedModel, store: ResponseStore, owner: bytes, max_request_tokens: int
    ) -> None:
        body.refuse(_UNSUPPORTED)
        if body.integer("top_logprobs") or "message.output_text.logprobs" in body.strings("include"):
            raise RequestError("top_logprobs and included logprobs are refused here; use /v1/chat/completions.")
        self._store, self._owner = store, owner
        items = self._read_items(body)
        images: Images = {}
        messages = read_messages(items, images)
        if instructions := body.string("instructions"):
            messages.insert(0, {"role": "system", "content": instructions})
        if not messages:
            raise RequestError("input must hold at least one message.")
        tools, namespaces = read_tools(body, items)
        tool_options = _read_tool_choice(body, has_tools=bool(tools))
        conversation, tool_options = make_chat(messages, images, tools, tool_options, read_template_kwargs(body))
        options = _read_options(body, served)
        if body.choice("truncation", ("auto", "disabled"), "disabled") == "auto":
            conversation = truncated(conversation, served, max_request_tokens, options.max_tokens)

        response_id = f"resp_{os.urandom(16).hex()}"
        self._turn = ChatTurn(served, response_id, conversation, tool_options, options)
        self.inputs = [self._turn.input]
        self.stream = body.flag("stream")
        self._output = OutputBuilder(response_id, namespaces)
        self._sequence_numbers = itertools.count()
        self._has_begun = False
        self._response: dict[str, Any] = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": read_model(body, served),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": body.flag("store", True),
            "temperature": options.sampling.temperature,
            "top_p": options.sampling.top_p,
            # Written once, here: that refuses what is nested too deeply, and three events repeat the tools.
            **{name: orjson.Fragment(to_json(name, body.get(name, default))) for name, default in _ECHOED.items()},
        }
        self._input_items = to_json("input", [item.values for item in items]) if self._response["store"] else ""

    def serialize_response(self, deltas: list[Delta]) -> object:
        self._read(*deltas)
        return self._response

    def serialize_delta(self, delta: Delta) -> bytes:
        return self._begin() + self._serialize(self._read(delta))

    def serialize_end(self) -> bytes:
        return self._serialize([(str(self._response["status"]), {"response": self._response})])

    def serialize_error(self, error: Exception) -> bytes:
        events = self._begin() + self._serialize(self._output.close("incomplete"))
        details = {"code": "server_error", "message": openai_error(error)["message"]}
        self._response |= {"status": "failed", "error": details, "output": self._output.items, "store": False}
        return events + self.serialize_end()

    def _read_items(self, body: Fields) -> list[Fields]:
        """The items of the chain that this request continues, and then its own."""
        earlier = []
        if previous_id := body.string("previous_response_id"):
            previous = self._store.get(self._owner, previous_id)
            earlier = orjson.loads(previous.input_items) + orjson.loads(previous.response)["output"]
        items = [Fields(item, "previous_response_id") for item in earlier]
        if isinstance(text := body.get("input"), str):
            return [*items, Fields({"role": "user", "content": text}, "input")]

        @cache
        def stored_items(response_id: str) -> dict[str, Item]:
            return {
                item["id"]: item for item in orjson.loads(self._store.get(self._owner, response_id).response)["output"]
            }

        referenced = set()
        for item in body.children("input"):
            if item.get("type", "item_reference") == "item_reference" and item.get("role") is None:
                item.require("id")
                item_id = item.string("id")
                if item_id in referenced:  # A small body could otherwise stand for gigabytes.
                    raise item.invalid("id", "an item that the input does not hold yet")
                if not (found := stored_items(response_id_of(item_id)).get(item_id)):
                    raise NotFound(f"{item.path('id')} names no stored item.")
                referenced.add(item_id)
                item = Fields(found, item.path("id"))
            items.append(item)
        return items

    def _begin(self) -> bytes:
        names = () if self._has_begun else ("created", "in_progress")
        self._has_begun = True
        return self._serialize([(name, {"response": self._response}) for name in names])

    def _serialize(self, events: list[Event]) -> bytes:
        return b"".join(
            named_event(f"response.{name}", sequence_number=next(self._sequence_numbers), **fields)
            for name, fields in events
        )

    def _read(self, delta: Delta) -> list[Event]:
        output = self._output
        events = [event for span in self._turn.read(delta) for event in output.add(span)]
        if not delta.finish:
            return events
        status = "completed" if delta.finish.reason == "stop" else "incomplete"
        events += output.close(status)
        if status == "completed" and all(item["type"] == "reasoning" for item in output.items):
            # Without a message, agents ask again for ever.
            events += output.add(Span("content")) + output.close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if delta.finish.reason == "length" else None,
            "output": output.items,
            "usage": self._usage(delta),
        }
        if self._response["store"]:
            stored = StoredResponse(orjson.dumps(self._response), self._input_items.encode())
            self._response["store"] = self._store.put(self._owner, delta.sample.rid, stored)
        return events

    def _usage(self, delta: Delta) -> dict[str, Any]:
        sample = delta.sample
        return {
            "input_tokens": len(sample.prompt),
            "input_tokens_details": {"cached_tokens": sample.prefill.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": delta.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._turn.reasoning_tokens},
            "total_tokens": len(sample.prompt) + delta.completion_tokens,
        }


def _read_options(body: Fields, served: ServedModel) -> GenerationOptions:
    options = read_chat_options(body, served)
    if options.n != 1:
        raise body.invalid("n", "1, since a response has one output")
    max_tokens = body.integer("max_output_tokens", options.max_tokens, low=0)
    options = replace(options, max_tokens=max_tokens, max_tokens_may_shrink=True)
    return with_output_format(options, body.child("text").child("format"))


def _read_tool_choice(body: Fields, has_tools: bool) -> ToolOptions:
    """A choice that only a hosted tool could meet is dropped with that tool."""
    choice = body.get("tool_choice")
    names_hosted = isinstance(choice, dict) and choice.get("type", "function") not in (*TOOL_TYPES, "allowed_tools")
    if names_hosted or (choice == "required" and body.get("tools") and not has_tools):
        return ToolOptions(parallel=body.flag("parallel_tool_calls", True))
    tool_options = read_tool_choice(body)
    allows_only_hosted = tool_options.allowed == [] and body.child("tool_choice").get("tools")
    return replace(tool_options, choice="auto") if allows_only_hosted else tool_options
