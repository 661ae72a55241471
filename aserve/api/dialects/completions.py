"""OpenAI's /v1/completions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from orjson import dumps

from aserve.api.budgets import MAX_ENTRIES
from aserve.api.dialects.json_pieces import json_list
from aserve.api.dialects.openai import OpenAIRequest
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import UNSUPPORTED_OUTSIDE_CHATS, read_options, read_prompts, read_top_logprobs
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, GenerateInput, Sample
from aserve.errors import RequestError
from aserve.messages import LOWEST_LOGPROB, LogprobParams, TokenLogprobs
from aserve.tokenization.detokenize import IncrementalDetokenizer
from aserve.tokenization.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16
_TEXT_ONLY_CHUNK = b'%b{"index":%d,"text":%b,"logprobs":null,"finish_reason":null,"matched_stop":null}]}\n\n'


class _LogprobColumns:
    """One choice's logprobs as parallel arrays, with each token's place in the choice's text."""

    def __init__(self, tokenizer: Tokenizer, sample: Sample, names_tokens_by_id: bool) -> None:
        self._names_tokens_by_id = names_tokens_by_id
        self._tokenizer = tokenizer
        self._detokenizer = IncrementalDetokenizer(tokenizer, sample.input.options.detokenize)
        self._offset = 0

    def for_prompt(self, sample: Sample, echoed: str) -> dict[str, Iterable[Any]]:
        tokenizer, params = self._tokenizer, sample.input.options.detokenize
        # A special token counts towards the offsets only if the echoed text spells it out.
        spelled = {
            token
            for token in tokenizer.special_ids.intersection(sample.prompt)
            if tokenizer.token_text(token) in echoed
        }
        self._detokenizer = IncrementalDetokenizer(tokenizer, replace(params, kept_tokens=frozenset(spelled)))
        columns = self.for_tokens(sample.prompt[: 1 + len(sample.prefill.logprobs)], [None, *sample.prefill.logprobs])
        self._detokenizer = IncrementalDetokenizer(tokenizer, params)
        added = max(self._offset - len(echoed), 0)  # SentencePiece puts a space before the text.
        columns["text_offset"] = [max(offset - added, 0) for offset in columns["text_offset"]]
        self._offset = len(echoed)
        return columns

    def for_tokens(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs | None]) -> dict[str, Iterable[Any]]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.step(token))
        return {
            "tokens": map(self._token_name, tokens),
            "token_logprobs": [entry.logprob if entry else None for entry in logprobs],
            "top_logprobs": (self._alternatives(entry) if entry else None for entry in logprobs),
            "text_offset": offsets,
        }

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):  # OpenAI always lists the sampled token.
            by_name.setdefault(self._token_name(token), logprob)  # Of two tokens with the same text, the likelier wins.
        return by_name

    def _token_name(self, token: int) -> str:
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionRequest(OpenAIRequest):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, body: Fields, served: ServedModel) -> None:
        super().__init__(body, served)
        body.refuse(UNSUPPORTED_OUTSIDE_CHATS)
        body.require("prompt")
        prompts, is_batch = read_prompts(body, "prompt", served)
        options = read_options(body, served, _DEFAULT_MAX_TOKENS)
        self._echo = body.flag("echo")
        if self._echo:
            served.require_tokenizer("echo")
        logprob_params = None
        if body.get("logprobs", False) is not False:
            served.require_tokenizer("logprobs")
            logprob_params = LogprobParams(
                read_top_logprobs(body, "logprobs", served), prompt_start=0 if self._echo else None
            )
        self._with_logprobs = logprob_params is not None
        self._n, self._best_of = options.n, max(body.integer("best_of", 1, high=MAX_ENTRIES), options.n)
        if self._best_of > self._n:
            if self.stream:
                raise RequestError("best_of above n cannot be streamed, since only finished samples can be ranked.")
            options, logprob_params = replace(options, n=self._best_of), logprob_params or LogprobParams()
        add_special_tokens = body.flag("add_special_tokens", True)
        self.with_token_ids |= served.tokenizer is None
        repeats_prompt = self._echo or self.with_token_ids
        self.inputs = [
            GenerateInput(
                rid=f"{self.rid}_{index}" if is_batch else self.rid,
                prompt=prompt,
                options=options,
                logprob_params=logprob_params,
                add_special_tokens=add_special_tokens,
                repeats_prompt=repeats_prompt,
            )
            for index, prompt in enumerate(prompts)
        ]
        self.is_text_only &= not (repeats_prompt or logprob_params)
        self._columns: dict[int, _LogprobColumns] = {}
        self._decoded_prompts: dict[str, str] = {}

    def serialize_response(self, deltas: list[Delta]) -> object:
        if self._best_of == self._n:
            return super().serialize_response(deltas)
        for delta in deltas:  # The usage includes the samples that are not returned.
            self.count(delta)
        by_prompt = [deltas[first : first + self._best_of] for first in range(0, len(deltas), self._best_of)]
        best = [delta for own in by_prompt for delta in sorted(own, key=_mean_logprob, reverse=True)[: self._n]]
        return self.response([{**self.choice(delta), "index": index} for index, delta in enumerate(best)])

    def serialize_delta(self, delta: Delta) -> bytes:
        if self.is_text_only and delta.finish is None:
            return _TEXT_ONLY_CHUNK % (self.chunk_start, delta.sample.index, dumps("".join(delta.token_texts)))
        return self.chunk(self.choice(delta))

    def choice(self, delta: Delta) -> dict[str, Any]:
        sample = delta.sample
        echoes = self._echo and delta.is_first
        echoed = self._prompt_text(sample) if echoes else ""
        choice = {"text": echoed + delta.text, **self.common_fields(delta)}
        if self._with_logprobs:
            if sample.index not in self._columns:
                tokenizer = self.served.require_tokenizer("logprobs")
                self._columns[sample.index] = _LogprobColumns(tokenizer, sample, self.names_tokens_by_id)
            columns = self._columns[sample.index]
            before = columns.for_prompt(sample, echoed) if echoes else {}
            after = columns.for_tokens(delta.tokens, delta.logprobs)
            choice["logprobs"] = {
                name: json_list(chain(before.get(name, ()), column)) for name, column in after.items()
            }
        return choice

    def _prompt_text(self, sample: Sample) -> str:
        if isinstance(sample.input.prompt, str) and not sample.is_truncated:
            return sample.input.prompt
        if (rid := sample.input.rid) not in self._decoded_prompts:
            skip = sample.input.options.detokenize.skip_special_tokens
            self._decoded_prompts[rid] = self.served.require_tokenizer("echo").decode(sample.prompt, skip)
        return self._decoded_prompts[rid]


def _mean_logprob(delta: Delta) -> float:
    return fmean(entry.logprob for entry in delta.logprobs) if delta.logprobs else LOWEST_LOGPROB
