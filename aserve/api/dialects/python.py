"""The dialect of `Engine`: keyword arguments in, dataclasses out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aserve.api.parsing.fields import Fields, invalid, pack_ids
from aserve.api.parsing.messages import read_chat
from aserve.api.parsing.sampling_params import (
    read_chat_options,
    read_image_data,
    read_options,
    read_rid,
    read_top_logprobs,
)
from aserve.api.replies.chat_turn import ChatTurn, Span, joined
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, GenerateInput, GenerationOptions
from aserve.errors import RequestError
from aserve.messages import LogprobParams, TokenLogprobs


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token_id: int
    logprob: float
    top: Mapping[int, float]  # The likeliest tokens at this position, best first.


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, incomplete if max_tokens was reached.


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole output, or in a stream what is new since the last one."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # stop, length, tool_calls or abort; None until the end of a stream.
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # From the prompt's second token on.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # In a stream they come whole, at the end.


def is_batch(values: object) -> bool:
    """Whether this is a list of prompts or of conversations, and not one prompt's token ids or one's messages."""
    if not isinstance(values, list | tuple) or not values or isinstance(values[0], int | Mapping):
        return False
    return any(isinstance(value, str | list | tuple) or getattr(value, "ndim", 0) > 0 for value in values)


class PromptRequest:
    def __init__(self, served: ServedModel, prompt: str | Iterable[int], keywords: Mapping[str, Any]) -> None:
        fields = Fields(dict(keywords))
        if not isinstance(prompt, str):
            if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
                raise invalid("prompt", "a string or token ids", prompt)
            ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)  # Arrays and tensors.
            if is_batch(ids):
                if hasattr(prompt, "keys"):  # A dict or a data frame, which gave its keys.
                    raise invalid("prompt", "a string or token ids", prompt)
                raise _one_at_a_time("prompt", "generate")
            prompt = pack_ids("prompt", ids, served.vocab_size)
        options, logprob_params = read_options(fields, served, None), _read_logprob_params(fields, served)
        images = read_image_data(fields.get("image_data"), "image_data", served)
        self.input = GenerateInput(
            read_rid(fields), prompt, options, logprob_params, fields.flag("add_special_tokens", True), images=images
        )
        _refuse_unsupported(fields, options)

    def completion(self, delta: Delta) -> Completion:
        return Completion(
            text=delta.text, finish_reason=delta.finish.reason if delta.finish else None, **_common_fields(delta)
        )


class ChatRequest:
    def __init__(self, served: ServedModel, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> None:
        if is_batch(messages) and not isinstance(messages[0], str):
            raise _one_at_a_time("conversation", "chat")
        fields = Fields({**keywords, "messages": messages})
        conversation, tool_options = read_chat(fields)
        options = read_chat_options(fields, served)
        logprob_params, separate = _read_logprob_params(fields, served), fields.flag("separate_reasoning", True)
        rid = read_rid(fields)
        self._make_turn = partial(ChatTurn, served, rid, conversation, tool_options, options, logprob_params, separate)
        self._calls: list[Span] = []
        _refuse_unsupported(fields, options)

    def render(self) -> GenerateInput:
        """Apply the chat template, which takes too long for the event loop. It comes before any `completion`."""
        self._turn = self._make_turn()
        return self._turn.input

    def completion(self, delta: Delta) -> Completion:
        spans = self._turn.read(delta)
        for span in spans:
            if span.name:
                self._calls.append(span)
            elif span.kind == "tool_call":
                self._calls[-1].text += span.text
        calls = self._calls if delta.finish else []
        return Completion(
            text=joined(spans, "content"),
            reasoning=joined(spans, "reasoning"),
            tool_calls=[ToolCall(id=str(call.call_id), name=str(call.name), arguments=call.text) for call in calls],
            finish_reason=self._turn.finish_reason(delta),
            **_common_fields(delta),
        )


def _read_logprob_params(fields: Fields, served: ServedModel) -> LogprobParams | None:
    top, of_prompt = read_top_logprobs(fields, "top_logprobs", served), fields.flag("prompt_logprobs")
    if not (fields.flag("logprobs") or top or of_prompt):
        return None
    return LogprobParams(top, prompt_start=0 if of_prompt else None)


def _refuse_unsupported(fields: Fields, options: GenerationOptions) -> None:
    fields.refuse_unread()
    if options.n != 1:
        raise RequestError("n must be 1 here; for more samples give the same prompt several times.")


def _one_at_a_time(noun: str, method: str) -> RequestError:
    return RequestError(
        f"A call takes one {noun}, not a list of them; make several calls at once with asyncio.gather, or give the "
        f"list to aserve.LLM.{method}."
    )


def _common_fields(delta: Delta) -> dict[str, Any]:
    prefill = delta.sample.prefill
    return {
        "token_ids": delta.tokens,
        "prompt_tokens": len(delta.sample.prompt),
        "cached_tokens": prefill.cached_tokens,
        "logprobs": _logprobs(delta.logprobs),
        "prompt_logprobs": _logprobs(prefill.logprobs if delta.is_first else ()),
    }


def _logprobs(logprobs: Sequence[TokenLogprobs]) -> list[Logprob]:
    return [Logprob(token_id=entry.token, logprob=entry.logprob, top=dict(entry.top)) for entry in logprobs]
