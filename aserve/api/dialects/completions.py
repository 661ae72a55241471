"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orjson import dumps

from aserve.api.dialects.openai import OpenAICall
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import read_options, read_prompts, read_top_logprobs
from aserve.api.served_model import Served
from aserve.api.types import Delta, Job, Sample
from aserve.messages import LogprobParams, TokenLogprobs
from aserve.tokenization.detokenize import TextDecoder
from aserve.tokenization.tokenizer import Tokenizer

_DEFAULT_BUDGET = 16
_BARE_CHUNK = b'%b{"index":%d,"text":%b,"logprobs":null,"finish_reason":null,"matched_stop":null}]}\n\n'


class _LogprobColumns:
    """One choice's logprobs as parallel arrays, with each token's place in the choice's text."""

    def __init__(self, tokenizer: Tokenizer, sample: Sample) -> None:
        self._tokenizer = tokenizer
        self._decoder = TextDecoder(tokenizer, sample.job.options.text)
        self._offset = 0

    def of_prompt(self, sample: Sample, echoed: str) -> dict[str, list[Any]]:
        tokenizer, rules = self._tokenizer, sample.job.options.text
        spelled = {token for token in tokenizer.special_ids.intersection(sample.prompt) if self._name(token) in echoed}
        self._decoder = TextDecoder(tokenizer, replace(rules, kept_tokens=frozenset(spelled)))
        columns = self.of(sample.prompt[: 1 + len(sample.prefill.logprobs)], [None, *sample.prefill.logprobs])
        self._decoder = TextDecoder(tokenizer, rules)
        added = max(self._offset - len(echoed), 0)  # SentencePiece puts a space before the text.
        columns["text_offset"] = [max(offset - added, 0) for offset in columns["text_offset"]]
        self._offset = len(echoed)
        return columns

    def of(self, tokens: Sequence[int], scores: Sequence[TokenLogprobs | None]) -> dict[str, list[Any]]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.step(token))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._alternatives(score) for score in scores],
            "text_offset": offsets,
        }

    def _alternatives(self, score: TokenLogprobs) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token, logprob in score.top:
            by_name.setdefault(self._name(token), logprob)  # Of two tokens that read alike, the better one.
        return by_name

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Completions(OpenAICall):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        body.require("prompt")
        prompts, is_batch = read_prompts(body, "prompt", served)
        options = read_options(body, served, _DEFAULT_BUDGET)
        self._echo = body.flag("echo")
        if self._echo:
            served.need_tokenizer("echo")
        logprob_params = None
        if body.get("logprobs", False) is not False:
            served.need_tokenizer("logprobs")
            logprob_params = LogprobParams(
                read_top_logprobs(body, "logprobs", served), prompt_start=0 if self._echo else None
            )
        add_special_tokens = body.flag("add_special_tokens", True)
        self.with_token_ids |= served.tokenizer is None
        repeats = self._echo or self.with_token_ids
        self.jobs = [
            Job(
                f"{self.rid}_{index}" if is_batch else self.rid,
                prompt,
                options,
                logprob_params,
                add_special_tokens,
                repeats,
            )
            for index, prompt in enumerate(prompts)
        ]
        self.is_bare &= not (repeats or logprob_params)
        self._columns: dict[int, _LogprobColumns] = {}
        self._decoded_prompts: dict[str, str] = {}

    def events(self, delta: Delta) -> bytes:
        if self.is_bare and delta.ending is None:
            return _BARE_CHUNK % (self.chunk_start, delta.sample.index, dumps("".join(delta.pieces)))
        return self.chunk(self.choice(delta))

    def choice(self, delta: Delta) -> dict[str, Any]:
        sample = delta.sample
        echoes = self._echo and delta.is_first
        echoed = self._prompt_text(sample) if echoes else ""
        choice = {"text": echoed + delta.text, **self.common_fields(delta)}
        if sample.job.logprob_params:
            if sample.index not in self._columns:
                self._columns[sample.index] = _LogprobColumns(self.served.need_tokenizer("logprobs"), sample)
            columns = self._columns[sample.index]
            before = columns.of_prompt(sample, echoed) if echoes else {}
            after = columns.of(delta.tokens, delta.logprobs)
            choice["logprobs"] = {name: before.get(name, []) + column for name, column in after.items()}
        return choice

    def _prompt_text(self, sample: Sample) -> str:
        if isinstance(sample.job.prompt, str) and not sample.is_truncated:
            return sample.job.prompt
        if (rid := sample.job.rid) not in self._decoded_prompts:
            skip = sample.job.options.text.skip_special_tokens
            self._decoded_prompts[rid] = self.served.need_tokenizer("echo").decode(sample.prompt, skip)
        return self._decoded_prompts[rid]
