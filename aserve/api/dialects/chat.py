"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orjson import dumps

from aserve.api.dialects.json_pieces import json_list
from aserve.api.dialects.openai import OpenAIRequest
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import read_chat
from aserve.api.parsing.sampling_params import read_chat_options, read_top_logprobs
from aserve.api.replies.chat_turn import ChatTurn, Span, joined
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta
from aserve.errors import RequestError
from aserve.messages import LogprobParams, TokenLogprobs

_UNSUPPORTED = {
    "chat_template": "a template in the request",
    "echo": "echo in a chat",
    "documents": "documents",
    "input_ids": "token ids in a chat",
    "add_special_tokens": "special tokens beyond the template's",
}
_TEXT_ONLY_CHUNK = (
    b'%b{"index":%d,"delta":{"content":%b,"reasoning_content":null,"reasoning":null},'
    b'"logprobs":null,"finish_reason":null,"matched_stop":null}]}\n\n'
)


class ChatCompletionRequest(OpenAIRequest):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Fields, served: ServedModel) -> None:
        super().__init__(body, served)
        body.refuse(_UNSUPPORTED)
        if set(body.strings("modalities")) - {"text"}:
            raise body.invalid("modalities", "only text")
        self._tokenizer = served.require_tokenizer("A chat")
        conversation, tool_options = read_chat(body)
        top = read_top_logprobs(body, "top_logprobs", served)
        if top and not body.flag("logprobs"):
            raise RequestError("top_logprobs needs logprobs to be true.")
        logprob_params = LogprobParams(top) if body.flag("logprobs") else None
        options = read_chat_options(body, served)
        self._turn = ChatTurn(
            served, self.rid, conversation, tool_options, options, logprob_params, body.flag("separate_reasoning", True)
        )
        self.inputs = [replace(self._turn.input, repeats_prompt=self.with_token_ids)]
        self._streams_reasoning = body.flag("stream_reasoning", True)
        self._held_reasoning: dict[int, str] = {}
        self.is_text_only &= logprob_params is None and self._streams_reasoning

    def reasoning_tokens(self) -> int:
        return self._turn.reasoning_tokens

    def choice(self, delta: Delta) -> dict[str, Any]:
        spans = self._turn.read(delta)
        calls = [_tool_call(span) for span in spans if span.kind == "tool_call"]
        message = _message(joined(spans, "content") or (None if calls else ""), joined(spans, "reasoning"))
        return {
            **self.common_fields(delta),
            "message": {"role": "assistant", **message, "tool_calls": calls or None},
            "logprobs": self._logprobs(delta.logprobs) if delta.sample.input.logprob_params else None,
            "finish_reason": self._turn.finish_reason(delta),
        }

    def serialize_delta(self, delta: Delta) -> bytes:
        spans, is_first = self._turn.read(delta), delta.is_first
        if self.is_text_only and not (is_first or delta.finish) and len(spans) == 1 and spans[0].kind == "content":
            return _TEXT_ONLY_CHUNK % (self.chunk_start, delta.sample.index, dumps(spans[0].text))
        if not self._streams_reasoning:
            spans = self._hold_reasoning(delta, spans)
        message_deltas = [_message_delta(span) for span in spans]
        fields = self.common_fields(delta)
        plain = {"index": delta.sample.index, "logprobs": None, "finish_reason": None, "matched_stop": None}
        details = {name: value for name, value in fields.items() if name not in plain}
        if delta.logprobs:
            details["logprobs"] = self._logprobs(delta.logprobs)
        if details and not message_deltas:
            message_deltas = [_message(None)]
        choices: list[dict[str, Any]] = [{**plain, "delta": message_delta} for message_delta in message_deltas]
        if choices:
            choices[0] |= details
        if is_first:
            choices.insert(0, {**plain, "delta": {"role": "assistant", **_message("")}})
        if delta.finish:
            finish = {"finish_reason": self._turn.finish_reason(delta), "matched_stop": delta.finish.matched}
            choices.append({**plain, "delta": _message(None), **finish})
        return b"".join(map(self.chunk, choices))

    def _hold_reasoning(self, delta: Delta, spans: list[Span]) -> list[Span]:
        """With `stream_reasoning` off, the reasoning goes out in one piece, once it has ended."""
        reasoning = self._held_reasoning.pop(delta.sample.index, "") + joined(spans, "reasoning")
        answer = [span for span in spans if span.kind != "reasoning"]
        if answer or delta.finish:
            return [Span("reasoning", reasoning), *answer] if reasoning else answer
        self._held_reasoning[delta.sample.index] = reasoning
        return []

    def _logprobs(self, logprobs: Sequence[TokenLogprobs]) -> dict[str, Any]:
        content = json_list(
            {
                **self._logprob_entry(entry.token, entry.logprob),
                "top_logprobs": [self._logprob_entry(*pair) for pair in entry.top],
            }
            for entry in logprobs
        )
        return {"content": content}

    def _logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        name = f"token_id:{token}" if self.names_tokens_by_id else data.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": list(data)}


def _message(content: str | None, reasoning: str | None = None) -> dict[str, Any]:
    """SGLang's clients read `reasoning_content`, and vLLM's read `reasoning`."""
    return {"content": content, "reasoning_content": reasoning or None, "reasoning": reasoning or None}


def _message_delta(span: Span) -> dict[str, Any]:
    if span.kind == "tool_call":
        return {**_message(None), "tool_calls": [_tool_call(span)]}
    return _message(span.text) if span.kind == "content" else _message(None, span.text)


def _tool_call(span: Span) -> dict[str, Any]:
    kind, key = ("custom", "input") if span.is_custom else ("function", "arguments")
    return {"index": span.call_index, "id": span.call_id, "type": kind, kind: {"name": span.name, key: span.text}}
