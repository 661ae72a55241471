"""Turns jobs into the engine's requests: tokenizes, checks the lengths and compiles the grammars."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from aserve.api.grammar import GrammarSpec
from aserve.api.parsing.fields import pack_ids
from aserve.api.parsing.sampling_params import MAX_SAMPLES
from aserve.api.served_model import ServedModel
from aserve.api.types import GenerateInput, Sample
from aserve.api.workers import Workers
from aserve.errors import RequestError
from aserve.messages import EngineInfo, Grammar, LogprobParams, Request

MAX_PROMPT_LOGPROBS = 4_000_000  # Positions times entries, in one request.
_INLINE_CHARS = 256  # Tokenizing this much takes less time than a trip to another thread.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_MAX_OUTPUT_LOGPROBS = 12_000_000
_MAX_REPEATED_TOKENS = 16_000_000


class _PreparedPrompt(NamedTuple):
    prompt: Sequence[int]
    is_truncated: bool
    max_new_tokens: int
    logprob_params: LogprobParams | None


class InputProcessor:
    def __init__(self, served: ServedModel, info: EngineInfo, workers: Workers) -> None:
        self._served = served
        self._info = info
        self._keys = itertools.count()
        self._workers = workers

    async def process(self, inputs: Sequence[GenerateInput]) -> tuple[list[Sample], list[Request]]:
        count = sum(gen_input.options.n for gen_input in inputs)
        if count > MAX_SAMPLES:
            raise RequestError(f"The request asks for {count} samples (prompts times n); the limit is {MAX_SAMPLES}.")
        chars = sum(len(gen_input.prompt) for gen_input in inputs if isinstance(gen_input.prompt, str))
        fitted = (
            await self._workers.run_text(lambda: self._fit_all(inputs))
            if chars > _INLINE_CHARS
            else self._fit_all(inputs)
        )
        specs = Counter(
            spec for gen_input in inputs if (spec := gen_input.options.grammar) for _ in range(gen_input.options.n)
        )
        grammars = {spec: await self._start_grammars(spec, users) for spec, users in specs.items()}

        samples: list[Sample] = []
        requests = []
        for gen_input, (prompt, is_truncated, max_new_tokens, logprob_params) in zip(inputs, fitted, strict=True):
            base, spec = gen_input.options.sampling, gen_input.options.grammar
            if spec:  # It ends on one of these even under ignore_eos.
                base = replace(base, stop_token_ids=base.stop_token_ids | self._served.eos_token_ids)
            for sample_index in range(gen_input.options.n):
                seed = None if base.seed is None else (base.seed + sample_index * _SEED_STRIDE) % 2**63
                floor = min(base.min_new_tokens, max_new_tokens)
                sampling = replace(base, max_new_tokens=max_new_tokens, min_new_tokens=floor, seed=seed)
                grammar = grammars[spec].pop() if spec else None
                requests.append(Request(next(self._keys), prompt, sampling, logprob_params, grammar))
                rid = f"{gen_input.rid}_{sample_index}" if gen_input.options.n > 1 else gen_input.rid
                samples.append(Sample(len(samples), rid, gen_input, prompt, is_truncated))
        return samples, requests

    async def _start_grammars(self, spec: GrammarSpec, count: int) -> list[Grammar]:
        compiler, seconds = self._served.grammars, self._served.settings.grammar_timeout
        assert compiler is not None  # The options were refused otherwise.

        def start() -> list[Grammar]:
            compiled = compiler.compile(spec)
            return [compiled.start() for _ in range(count)]

        if compiler.is_cached(spec):  # It need not wait behind slow compilations.
            return await self._workers.run_text(start)
        try:
            return await self._workers.run_grammar(start, seconds)
        except TimeoutError:
            raise RequestError(
                f"The {spec.kind} grammar took over {seconds:g} s to compile (--grammar-timeout)."
            ) from None

    def _fit_all(self, inputs: Sequence[GenerateInput]) -> list[_PreparedPrompt]:
        fitted, logprobs, output_logprobs, repeated = [], 0, 0, 0
        for gen_input in inputs:
            tokens = self._tokenize(gen_input)
            prompt, max_new_tokens = self._fit(
                tokens, gen_input.options.max_tokens, gen_input.options.sampling.min_new_tokens
            )
            logprob_params = gen_input.logprob_params
            per_position = (
                (1 + logprob_params.top + len(logprob_params.token_ids)) * gen_input.options.n if logprob_params else 0
            )
            if logprob_params and gen_input.options.max_tokens is None:  # Nobody asked for the rest of the context.
                max_new_tokens = min(max_new_tokens, max(_MAX_OUTPUT_LOGPROBS // (per_position * len(inputs)), 1))
            output_logprobs += max_new_tokens * per_position
            if logprob_params and logprob_params.prompt_start is not None:
                positions = len(prompt) - logprob_params.prompt_start
                if positions < 0:
                    raise RequestError(f"logprob_start_len lies beyond the prompt's {len(prompt)} tokens.")
                logprobs += positions * per_position
                if positions <= 1:
                    logprob_params = replace(logprob_params, prompt_start=None)
            if gen_input.repeats_prompt:
                repeated += len(prompt) * gen_input.options.n
            fitted.append(_PreparedPrompt(prompt, len(prompt) < len(tokens), max_new_tokens, logprob_params))
        if repeated > _MAX_REPEATED_TOKENS:
            raise RequestError(f"The reply would repeat {repeated} prompt tokens; the limit is {_MAX_REPEATED_TOKENS}.")
        if logprobs > MAX_PROMPT_LOGPROBS:
            raise RequestError(f"The request asks for {logprobs} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}.")
        if output_logprobs > _MAX_OUTPUT_LOGPROBS:
            raise RequestError(
                f"The request asks for {output_logprobs} output logprobs; the limit is {_MAX_OUTPUT_LOGPROBS}."
            )
        return fitted

    def _tokenize(self, gen_input: GenerateInput) -> Sequence[int]:
        if not isinstance(gen_input.prompt, str):
            return gen_input.prompt
        tokenizer = self._served.require_tokenizer("A text prompt")
        ids = tokenizer.encode(gen_input.prompt, gen_input.add_special_tokens, self._info.max_request_tokens).tolist()
        return pack_ids("the tokenized prompt", ids, self._served.vocab_size)  # The model may have fewer rows.

    def _fit(self, prompt: Sequence[int], max_new_tokens: int | None, min_new_tokens: int) -> tuple[Sequence[int], int]:
        """The prompt and budget to run, within the context and the pool."""
        if not prompt:
            raise RequestError("The prompt is empty: it has no tokens.")
        if max_new_tokens is not None and min_new_tokens > max_new_tokens:
            raise RequestError(
                f"min_tokens is {min_new_tokens}, which exceeds the limit of {max_new_tokens} new tokens."
            )
        limit = self._info.max_request_tokens
        needed = max(min_new_tokens, 1) if max_new_tokens is None else max_new_tokens
        if len(prompt) + needed > limit:
            if not self._served.settings.allow_auto_truncate:
                raise self._too_long(len(prompt), needed)
            prompt, max_new_tokens = prompt[: limit - min(needed, 1)], None if needed else 0
        return prompt, limit - len(prompt) if max_new_tokens is None else max_new_tokens

    def _too_long(self, prompt: int, max_new_tokens: int) -> RequestError:
        info = self._info
        bound = "at least " if prompt > info.max_request_tokens else ""  # It may have been tokenized only in part.
        total = prompt + max_new_tokens
        need = f"the request needs {bound}{total}: {prompt} in the prompt and {max_new_tokens} for the output"
        if prompt + max_new_tokens > info.context_length:
            return RequestError(f"This model's maximum context length is {info.context_length} tokens, but {need}.")
        return RequestError(f"This server's KV cache holds only {info.max_total_tokens} tokens, but {need}.")
