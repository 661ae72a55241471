"""SGLang's /generate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_options, read_prompts, read_rid, read_top_logprobs
from aserve.api.replies.chat_turn import ReasoningCount
from aserve.api.served_model import Served
from aserve.api.types import Call, Delta, Ending, Job, Options, Sample
from aserve.errors import RequestError
from aserve.messages import LogprobParams, TokenLogprobs
from aserve.tokenization.stop_regex import StopPatterns

MAX_SCORED_IDS = 1024
_DEFAULT_BUDGET = 128
_PER_PROMPT = ("sampling_params", "rid", "return_logprob", "logprob_start_len", "top_logprobs_num")


@dataclass(slots=True)
class _Written:
    """A sample's output so far as JSON, so that a cumulative event copies it and never encodes it again."""

    text: bytearray = field(default_factory=bytearray)
    lists: dict[str, bytearray] = field(default_factory=dict)

    def extend_text(self, text: str) -> orjson.Fragment:
        self.text += orjson.dumps(text)[1:-1]
        return orjson.Fragment(b"".join((b'"', self.text, b'"')))

    def extend(self, name: str, items: Sequence[object]) -> orjson.Fragment:
        written = self.lists.setdefault(name, bytearray())
        if written and items:
            written += b","
        written += orjson.dumps(items)[1:-1]
        return orjson.Fragment(b"".join((b"[", written, b"]")))


class Generate(Call):
    def __init__(self, body: Fields, served: Served) -> None:
        body.refuse(UNSUPPORTED)
        if (body.get("text") is None) == (body.get("input_ids") is None):
            raise RequestError("The request needs either text or input_ids.")
        prompts, is_batch = read_prompts(body, body.spelling("text", "input_ids"), served)
        self._served = served
        self.stream = body.flag("stream")
        self._with_token_text = body.flag("return_text_in_logprobs")
        if self._with_token_text:
            served.need_tokenizer("return_text_in_logprobs")
        self._patterns = StopPatterns()
        self._options: dict[int, Options] = {}  # By the identity of sampling_params, which prompts often share.
        self.jobs = [
            self._read_job(prompt, _share(body, index, len(prompts)) if is_batch else body)
            for index, prompt in enumerate(prompts)
        ]
        if len({job.options.n for job in self.jobs}) > 1:
            raise RequestError("n must be the same for every prompt of a batch.")
        self._is_list = is_batch or self.jobs[0].options.n > 1
        self._cumulative = not served.settings.incremental_streaming_output
        self._written: dict[int, _Written] = {}
        self._reasoning: dict[int, ReasoningCount] = {}

    def _read_job(self, prompt: str | Sequence[int], body: Fields) -> Job:
        identity = id(body.get("sampling_params"))
        if identity not in self._options:
            self._options[identity] = self._read_options(body.child("sampling_params"))
        logprob_params = None
        if body.flag("return_logprob"):
            start = body.integer("logprob_start_len", -1, low=-1)
            logprob_params = LogprobParams(
                top=read_top_logprobs(body, "top_logprobs_num", self._served),
                token_ids=tuple(body.ids("token_ids_logprob", self._served.vocab_size, MAX_SCORED_IDS)),
                prompt_start=None if start < 0 else start,
            )
        return Job(read_rid(body), prompt, self._options[identity], logprob_params)

    def _read_options(self, parameters: Fields) -> Options:
        fills_context = "max_new_tokens" in parameters.values  # Unless it has a value.
        options = read_options(
            parameters, self._served, None if fills_context else _DEFAULT_BUDGET, patterns=self._patterns
        )
        self.interval = parameters.integer("stream_interval", self.interval, low=1)
        parameters.get("custom_params")  # Only a custom logit processor would read it.
        parameters.refuse_unread()
        return options

    def events(self, delta: Delta) -> bytes:
        reply = self._reply(delta)
        if self._is_list:
            reply["index"] = delta.sample.index
        return b"data: %b\n\n" % orjson.dumps(reply)

    def whole(self, deltas: list[Delta]) -> object:
        replies = [self._reply(delta) for delta in deltas]
        return replies if self._is_list else replies[0]

    def _reply(self, delta: Delta) -> dict[str, Any]:
        sample, ending = delta.sample, delta.ending
        written = self._written.get(sample.index)
        if written is None or not self._cumulative:
            written = self._written[sample.index] = _Written()
        meta: dict[str, Any] = {
            "id": sample.rid,
            "finish_reason": ending and _finish_reason(ending, delta.total),
            "prompt_tokens": len(sample.prompt),
            "completion_tokens": delta.total,
            "cached_tokens": sample.prefill.cached_tokens,
            "reasoning_tokens": self._reasoning_tokens(delta),
            "weight_version": self._served.settings.weight_version,
            "num_retractions": ending.retractions if ending else 0,
        }
        if ending:
            meta["e2e_latency"] = ending.seconds
            if self._served.settings.speculative_algorithm:
                meta["spec_verify_ct"] = sample.acceptance.steps
                meta["spec_accept_rate"] = sample.acceptance.rate
                meta["spec_accept_length"] = sample.acceptance.length
        if logprob_params := sample.job.logprob_params:
            inputs = self._input_logprobs(sample, logprob_params, delta.is_first)
            for name, items in (inputs | self._logprobs("output", delta.logprobs, logprob_params)).items():
                meta[name] = written.extend(name, items)
            meta["output_token_logprobs_length"] = delta.total
        reply = {"text": written.extend_text(delta.text)} if self._served.tokenizer else {}
        return {**reply, "output_ids": written.extend("output_ids", delta.tokens), "meta_info": meta}

    def _reasoning_tokens(self, delta: Delta) -> int:
        served, sample = self._served, delta.sample
        if not (served.reply_format.reasoning_parser and served.tokenizer):
            return 0
        if sample.index not in self._reasoning:
            self._reasoning[sample.index] = ReasoningCount(served.reply_format, served.tokenizer, sample.prompt)
        return self._reasoning[sample.index].after(delta)

    def _input_logprobs(self, sample: Sample, logprob_params: LogprobParams, is_first: bool) -> dict[str, list[Any]]:
        start = logprob_params.prompt_start
        if not is_first or start is None or start >= len(sample.prompt):
            return self._logprobs("input", (), logprob_params)
        lists = self._logprobs("input", sample.prefill.logprobs, logprob_params)
        for name, items in lists.items():  # Nothing is asked about the first position.
            items.insert(0, self._triple(sample.prompt[start], None) if name == "input_token_logprobs" else None)
        return lists

    def _logprobs(
        self, side: str, scores: Sequence[TokenLogprobs], logprob_params: LogprobParams
    ) -> dict[str, list[Any]]:
        lists: dict[str, list[Any]] = {f"{side}_token_logprobs": [self._triple(s.token, s.logprob) for s in scores]}
        if logprob_params.top:
            lists[f"{side}_top_logprobs"] = [self._triples(score.top) for score in scores]
        if logprob_params.token_ids:
            lists[f"{side}_token_ids_logprobs"] = [self._triples(score.requested) for score in scores]
        return lists

    def _triples(self, pairs: Iterable[tuple[int, float]]) -> list[object]:
        return [self._triple(token, logprob) for token, logprob in pairs]

    def _triple(self, token: int, logprob: float | None) -> object:
        tokenizer = self._served.tokenizer
        return logprob, token, tokenizer.token_text(token) if tokenizer and self._with_token_text else None


def _share(body: Fields, index: int, count: int) -> Fields:
    """One prompt's view of a batch's fields."""
    values = {name: body.get(name) for name in (*_PER_PROMPT, "token_ids_logprob")}
    for name, value in values.items():
        if isinstance(value, list) and (name in _PER_PROMPT or (value and isinstance(value[0], list | None))):
            if len(value) != count:
                raise RequestError(f"{name} has {len(value)} entries for {count} prompts.")
            values[name] = value[index]
        elif name == "rid" and isinstance(value, str) and value:
            values[name] = f"{value}_{index}"
    return Fields(values)


def _finish_reason(ending: Ending, length: int) -> dict[str, object]:
    if ending.reason == "stop":
        return {"type": "stop", "matched": ending.matched}
    if ending.reason == "length":
        return {"type": "length", "length": length}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
