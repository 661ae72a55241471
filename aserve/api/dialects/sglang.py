"""SGLang's /generate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import orjson

from aserve.api.adapters import read_adapter_name
from aserve.api.budgets import MAX_ENTRIES
from aserve.api.dialects.json_pieces import enclosed, extend_json
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import (
    UNSUPPORTED_OUTSIDE_CHATS,
    read_image_data,
    read_options,
    read_prompts,
    read_rid,
    read_scheduling,
    read_top_logprobs,
)
from aserve.api.replies.chat_turn import ReasoningTokenCounter
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, Delta, FinishInfo, GenerateInput, GenerationOptions, Sample
from aserve.errors import RequestError
from aserve.messages import LogprobParams, TokenLogprobs
from aserve.tokenization.stop_regex import StopRegexCompiler

_DEFAULT_MAX_TOKENS = 128
_PER_PROMPT = ("sampling_params", "rid", "return_logprob", "logprob_start_len", "top_logprobs_num", "image_data")
_PER_BATCH = ("n", "scheduling.user", "scheduling.priority", "scheduling.timeout")
_LABELS = ("cache_salt", "extra_key", "lora_path")
_UNSUPPORTED = {name: feature for name, feature in UNSUPPORTED_OUTSIDE_CHATS.items() if name != "image_data"}


@dataclass(slots=True)
class _CumulativeOutput:
    """A sample's output so far as JSON, so that a cumulative event copies it and never encodes it again."""

    text: bytearray = field(default_factory=bytearray)
    lists: dict[str, bytearray] = field(default_factory=dict)

    def extend_text(self, text: str) -> orjson.Fragment:
        self.text += orjson.dumps(text)[1:-1]
        return orjson.Fragment(b"".join((b'"', self.text, b'"')))

    def extend(self, name: str, items: Iterable[object]) -> orjson.Fragment:
        cumulative = self.lists.setdefault(name, bytearray())
        extend_json(cumulative, items)
        return enclosed(cumulative)


class GenerateRequest(ApiRequest):
    def __init__(self, body: Fields, served: ServedModel) -> None:
        body.refuse(_UNSUPPORTED)
        if (body.get("text") is None) == (body.get("input_ids") is None):
            raise RequestError("The request needs either text or input_ids.")
        prompts, is_batch = read_prompts(body, body.resolve_alias("text", "input_ids"), served)
        self._served = served
        self.stream = body.flag("stream")
        self._with_token_text = body.flag("return_text_in_logprobs")
        if self._with_token_text:
            served.require_tokenizer("return_text_in_logprobs")
        self._regex_compiler = StopRegexCompiler()
        # By the identity of sampling_params, which prompts often share.
        self._options: dict[int, GenerationOptions] = {}
        self.inputs = [
            self._read_input(prompt, _fields_of_prompt(body, index, len(prompts)) if is_batch else body)
            for index, prompt in enumerate(prompts)
        ]
        for name in _PER_BATCH:
            value_of = attrgetter(name)
            if len({value_of(gen_input.options) for gen_input in self.inputs}) > 1:
                raise RequestError(f"{name.rpartition('.')[2]} must be the same for every prompt of a batch.")
        self._is_list = is_batch or self.inputs[0].options.n > 1
        self._is_cumulative = not served.settings.incremental_streaming_output
        self._outputs: dict[int, _CumulativeOutput] = {}
        self._reasoning: dict[int, ReasoningTokenCounter] = {}

    def _read_input(self, prompt: str | Sequence[int], body: Fields) -> GenerateInput:
        identity = id(body.get("sampling_params"))
        if identity not in self._options:
            self._options[identity] = self._read_options(body.child("sampling_params"))
        logprob_params = None
        if body.flag("return_logprob"):
            start = body.integer("logprob_start_len", -1, low=-1)
            logprob_params = LogprobParams(
                top=read_top_logprobs(body, "top_logprobs_num", self._served),
                token_ids=tuple(body.ids("token_ids_logprob", self._served.vocab_size, MAX_ENTRIES)),
                prompt_start=None if start < 0 else start,
            )
        options = self._options[identity]
        if (scheduling := read_scheduling(body, options.scheduling)) != options.scheduling:
            options = replace(options, scheduling=scheduling)
        if adapter := read_adapter_name(body, self._served.settings):
            options = replace(options, adapter=adapter)
        images = read_image_data(body.get("image_data"), "image_data", self._served)
        return GenerateInput(read_rid(body), prompt, options, logprob_params, images=images)

    def _read_options(self, parameters: Fields) -> GenerationOptions:
        # An explicit null asks for the rest of the context, whereas an absent field gets the default.
        default_max_tokens = None if "max_new_tokens" in parameters.values else _DEFAULT_MAX_TOKENS
        options = read_options(parameters, self._served, default_max_tokens, regex_compiler=self._regex_compiler)
        self.stream_interval = parameters.integer("stream_interval", self.stream_interval, low=1)
        parameters.get("custom_params")  # Accepted and ignored: only a custom logit processor would use it.
        parameters.refuse_unread()
        return options

    def serialize_delta(self, delta: Delta) -> bytes:
        reply = self._reply(delta)
        if self._is_list:
            reply["index"] = delta.sample.index
        return b"data: %b\n\n" % orjson.dumps(reply)

    def serialize_response(self, deltas: list[Delta]) -> object:
        replies = [self._reply(delta) for delta in deltas]
        return replies if self._is_list else replies[0]

    def _reply(self, delta: Delta) -> dict[str, Any]:
        sample, finish = delta.sample, delta.finish
        cumulative = self._outputs.pop(sample.index, None) or _CumulativeOutput()
        if self._is_cumulative and not finish:
            self._outputs[sample.index] = cumulative
        meta: dict[str, Any] = {
            "id": sample.rid,
            "finish_reason": finish and _finish_reason(finish, delta.completion_tokens),
            "prompt_tokens": len(sample.prompt),
            "completion_tokens": delta.completion_tokens,
            "cached_tokens": sample.prefill.cached_tokens,
            "reasoning_tokens": self._reasoning_tokens(delta),
            "weight_version": finish.weight_version if finish else self._served.weights.version,
            "num_retractions": finish.retractions if finish else 0,
        }
        if finish:
            meta["e2e_latency"] = finish.e2e_latency
            if self._served.settings.speculative_algorithm:
                meta["spec_verify_ct"] = sample.spec_stats.steps
                meta["spec_accept_rate"] = sample.spec_stats.accept_rate
                meta["spec_accept_length"] = sample.spec_stats.accept_length
        if logprob_params := sample.input.logprob_params:
            of_prompt = self._input_logprobs(sample, logprob_params, delta.is_first)
            for name, items in (of_prompt | self._logprobs("output", delta.logprobs, logprob_params)).items():
                meta[name] = cumulative.extend(name, items)
            meta["output_token_logprobs_length"] = delta.completion_tokens
        reply = {"text": cumulative.extend_text(delta.text)} if self._served.tokenizer else {}
        return {**reply, "output_ids": cumulative.extend("output_ids", delta.tokens), "meta_info": meta}

    def _reasoning_tokens(self, delta: Delta) -> int:
        served, sample = self._served, delta.sample
        if not (served.reply_format.reasoning_parser and served.tokenizer):
            return 0
        if sample.index not in self._reasoning:
            self._reasoning[sample.index] = ReasoningTokenCounter(served.reply_format, served.tokenizer, sample.prompt)
        return self._reasoning[sample.index].count(delta)

    def _input_logprobs(
        self, sample: Sample, logprob_params: LogprobParams, is_first: bool
    ) -> dict[str, Iterable[Any]]:
        start = logprob_params.prompt_start
        if not is_first or start is None or start >= len(sample.prompt):
            return self._logprobs("input", (), logprob_params)
        lists = self._logprobs("input", sample.prefill.logprobs, logprob_params)
        first = self._triple(sample.prompt[start], None)  # SGLang lists the first position too, without a logprob.
        return {name: chain([first if name == "input_token_logprobs" else None], rest) for name, rest in lists.items()}

    def _logprobs(
        self, side: str, logprobs: Sequence[TokenLogprobs], logprob_params: LogprobParams
    ) -> dict[str, Iterable[Any]]:
        lists: dict[str, Iterable[Any]] = {}
        lists[f"{side}_token_logprobs"] = (self._triple(entry.token, entry.logprob) for entry in logprobs)
        if logprob_params.top:
            lists[f"{side}_top_logprobs"] = (self._triples(entry.top) for entry in logprobs)
        if logprob_params.token_ids:
            lists[f"{side}_token_ids_logprobs"] = (self._triples(entry.requested) for entry in logprobs)
        return lists

    def _triples(self, pairs: Iterable[tuple[int, float]]) -> list[object]:
        return [self._triple(token, logprob) for token, logprob in pairs]

    def _triple(self, token: int, logprob: float | None) -> object:
        tokenizer = self._served.tokenizer
        return logprob, token, tokenizer.token_text(token) if tokenizer and self._with_token_text else None


def _fields_of_prompt(body: Fields, index: int, count: int) -> Fields:
    """One prompt's view of a batch's fields."""
    values = {
        name: body.get(name)
        for name in (*_PER_PROMPT, *_LABELS, "model", "token_ids_logprob", "priority", "timeout", "user")
    }
    for name, value in values.items():
        # One prompt's token_ids_logprob is itself a list, so only a list of lists has an entry for each prompt.
        is_nested = isinstance(value, list) and bool(value) and isinstance(value[0], list | None)
        if name in ("image_data", "lora_path") and isinstance(value, list) and not any(value):  # It asks for nothing.
            values[name] = None
        elif is_nested or (isinstance(value, list) and name in _PER_PROMPT + _LABELS):
            if len(value) != count:
                raise RequestError(f"{name} has {len(value)} entries for {count} prompts.")
            values[name] = value[index]
        elif name == "rid" and isinstance(value, str) and value:
            values[name] = f"{value}_{index}"
    return Fields(values)


def _finish_reason(finish: FinishInfo, length: int) -> dict[str, object]:
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.reason == "length":
        return {"type": "length", "length": length}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
