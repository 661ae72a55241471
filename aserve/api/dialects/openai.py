"""What OpenAI's chat and completions routes share: the envelope, usage and stream options."""

import time
from typing import Any

import orjson

from aserve.api.errors import DONE
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_model_name, read_rid
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, Delta


def read_model(body: Fields, served: ServedModel) -> str:
    return read_model_name(body) or served.name


class OpenAIRequest(ApiRequest):
    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, body: Fields, served: ServedModel) -> None:
        body.refuse(UNSUPPORTED)
        model = read_model(body, served)
        self.served = served
        self.rid = read_rid(body, self.id_prefix)
        self.stream = body.flag("stream")
        stream_options = body.child("stream_options")
        self._final_usage = stream_options.flag("include_usage")
        self._running_usage = stream_options.flag("continuous_usage_stats")
        self.with_token_ids = body.flag("return_token_ids")
        self.names_tokens_by_id = body.flag("return_tokens_as_token_ids")
        self.envelope = {"id": self.rid, "object": self.chunk_object, "created": int(time.time()), "model": model}
        self.chunk_start = b'data: %b,"choices":[' % orjson.dumps(self.envelope)[:-1]
        # Whether a chunk in mid-stream holds only text, and so can be written from a template instead of a dict.
        self.is_text_only = not (self._running_usage or self.with_token_ids)
        self._counted: dict[int, int] = {}  # Each sample's tokens in the usage so far.
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def choice(self, delta: Delta) -> dict[str, Any]:
        """A choice of the whole reply."""
        raise NotImplementedError

    def reasoning_tokens(self) -> int:
        return 0

    def serialize_response(self, deltas: list[Delta]) -> object:
        return self.response([self.choice(delta) for delta in deltas])

    def response(self, choices: list[dict[str, Any]]) -> object:
        return {**self.envelope, "object": self.response_object, "choices": choices, "usage": self._usage()}

    def serialize_end(self) -> bytes:
        if not self._final_usage:
            return DONE
        return b'%b],"usage":%b}\n\n%b' % (self.chunk_start, orjson.dumps(self._usage()), DONE)

    def chunk(self, choice: dict[str, Any]) -> bytes:
        usage = b',"usage":' + orjson.dumps(self._usage()) if self._running_usage else b""
        return b"%b%b]%b}\n\n" % (self.chunk_start, orjson.dumps(choice), usage)

    def common_fields(self, delta: Delta) -> dict[str, Any]:
        """The fields that choices have on both routes. This also counts the delta towards the usage."""
        sample, finish = delta.sample, delta.finish
        self.count(delta)
        fields: dict[str, Any] = {
            "index": sample.index,
            "logprobs": None,
            "finish_reason": finish and finish.reason,
            "matched_stop": finish and finish.matched,
        }
        if self.with_token_ids:
            fields["token_ids"] = delta.tokens
            if delta.is_first:
                fields["prompt_token_ids"] = list(sample.prompt)
        return fields

    def count(self, delta: Delta) -> None:
        """Adds the delta to the usage. Doing so again changes nothing."""
        sample = delta.sample
        if sample.index not in self._counted and sample.is_first_of_prompt:
            self._prompt_tokens += len(sample.prompt)
            self._cached_tokens += sample.prefill.cached_tokens
        self._completion_tokens += delta.completion_tokens - self._counted.get(sample.index, 0)
        self._counted[sample.index] = delta.completion_tokens

    def _usage(self) -> dict[str, Any]:
        prompt, completion, reasoning = self._prompt_tokens, self._completion_tokens, self.reasoning_tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "reasoning_tokens": reasoning,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
