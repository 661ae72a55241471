"""Turns jobs into the engine's requests: tokenizes, checks the lengths and compiles the grammars."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from aserve.api.grammar import GrammarSpec
from aserve.api.parsing.fields import pack_ids
from aserve.api.parsing.sampling_params import MAX_SAMPLES
from aserve.api.served_model import Served
from aserve.api.types import Job, Sample
from aserve.api.workers import Workers
from aserve.errors import RequestError
from aserve.messages import EngineInfo, Grammar, LogprobParams, Request

MAX_PROMPT_LOGPROBS = 4_000_000  # Positions times entries, in one request.
_INLINE_CHARS = 256  # Tokenizing this much takes less time than a trip to another thread.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_MAX_OUTPUT_LOGPROBS = 12_000_000
_MAX_REPEATED_TOKENS = 16_000_000


class _Fitted(NamedTuple):
    prompt: Sequence[int]
    is_truncated: bool
    budget: int
    logprob_params: LogprobParams | None


class RequestMaker:
    def __init__(self, served: Served, info: EngineInfo, workers: Workers) -> None:
        self._served = served
        self._info = info
        self._keys = itertools.count()
        self._workers = workers

    async def make(self, jobs: Sequence[Job]) -> tuple[list[Sample], list[Request]]:
        count = sum(job.options.n for job in jobs)
        if count > MAX_SAMPLES:
            raise RequestError(f"The request asks for {count} samples (prompts times n); the limit is {MAX_SAMPLES}.")
        chars = sum(len(job.prompt) for job in jobs if isinstance(job.prompt, str))
        fitted = await self._workers.text(lambda: self._fit_all(jobs)) if chars > _INLINE_CHARS else self._fit_all(jobs)
        specs = Counter(spec for job in jobs if (spec := job.options.grammar) for _ in range(job.options.n))
        grammars = {spec: await self._start_grammars(spec, users) for spec, users in specs.items()}

        samples: list[Sample] = []
        requests = []
        for job, (prompt, is_truncated, budget, logprob_params) in zip(jobs, fitted, strict=True):
            base, spec = job.options.sampling, job.options.grammar
            if spec:  # It ends on one of these even under ignore_eos.
                base = replace(base, stop_token_ids=base.stop_token_ids | self._served.eos_token_ids)
            for turn in range(job.options.n):
                seed = None if base.seed is None else (base.seed + turn * _SEED_STRIDE) % 2**63
                floor = min(base.min_new_tokens, budget)
                sampling = replace(base, max_new_tokens=budget, min_new_tokens=floor, seed=seed)
                grammar = grammars[spec].pop() if spec else None
                requests.append(Request(next(self._keys), prompt, sampling, logprob_params, grammar))
                rid = f"{job.rid}_{turn}" if job.options.n > 1 else job.rid
                samples.append(Sample(len(samples), rid, job, prompt, is_truncated))
        return samples, requests

    async def _start_grammars(self, spec: GrammarSpec, count: int) -> list[Grammar]:
        compiler, seconds = self._served.grammars, self._served.settings.grammar_timeout
        assert compiler is not None  # The options were refused otherwise.

        def start() -> list[Grammar]:
            compiled = compiler.compile(spec)
            return [compiled.start() for _ in range(count)]

        if compiler.is_cached(spec):  # It need not wait behind slow compilations.
            return await self._workers.text(start)
        try:
            return await self._workers.grammar(start, seconds)
        except TimeoutError:
            raise RequestError(
                f"The {spec.kind} grammar took over {seconds:g} s to compile (--grammar-timeout)."
            ) from None

    def _fit_all(self, jobs: Sequence[Job]) -> list[_Fitted]:
        fitted, logprobs, output_logprobs, repeated = [], 0, 0, 0
        for job in jobs:
            tokens = self._tokenize(job)
            prompt, budget = self._fit(tokens, job.options.max_tokens, job.options.sampling.min_new_tokens)
            logprob_params = job.logprob_params
            per_position = (
                (1 + logprob_params.top + len(logprob_params.token_ids)) * job.options.n if logprob_params else 0
            )
            if logprob_params and job.options.max_tokens is None:  # Nobody asked for the rest of the context.
                budget = min(budget, max(_MAX_OUTPUT_LOGPROBS // (per_position * len(jobs)), 1))
            output_logprobs += budget * per_position
            if logprob_params and logprob_params.prompt_start is not None:
                positions = len(prompt) - logprob_params.prompt_start
                if positions < 0:
                    raise RequestError(f"logprob_start_len lies beyond the prompt's {len(prompt)} tokens.")
                logprobs += positions * per_position
                if positions <= 1:
                    logprob_params = replace(logprob_params, prompt_start=None)
            if job.repeats_prompt:
                repeated += len(prompt) * job.options.n
            fitted.append(_Fitted(prompt, len(prompt) < len(tokens), budget, logprob_params))
        if repeated > _MAX_REPEATED_TOKENS:
            raise RequestError(f"The reply would repeat {repeated} prompt tokens; the limit is {_MAX_REPEATED_TOKENS}.")
        if logprobs > MAX_PROMPT_LOGPROBS:
            raise RequestError(f"The request asks for {logprobs} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}.")
        if output_logprobs > _MAX_OUTPUT_LOGPROBS:
            raise RequestError(
                f"The request asks for {output_logprobs} output logprobs; the limit is {_MAX_OUTPUT_LOGPROBS}."
            )
        return fitted

    def _tokenize(self, job: Job) -> Sequence[int]:
        if not isinstance(job.prompt, str):
            return job.prompt
        tokenizer = self._served.need_tokenizer("A text prompt")
        ids = tokenizer.encode(job.prompt, job.add_special_tokens, self._info.max_request_tokens).tolist()
        return pack_ids("the tokenized prompt", ids, self._served.vocab_size)  # The model may have fewer rows.

    def _fit(self, prompt: Sequence[int], budget: int | None, least: int) -> tuple[Sequence[int], int]:
        """The prompt and budget to run, within the context and the pool."""
        if not prompt:
            raise RequestError("The prompt is empty: it has no tokens.")
        if budget is not None and least > budget:
            raise RequestError(f"min_tokens is {least}, which exceeds the limit of {budget} new tokens.")
        limit = self._info.max_request_tokens
        needed = max(least, 1) if budget is None else budget
        if len(prompt) + needed > limit:
            if not self._served.settings.allow_auto_truncate:
                raise self._too_long(len(prompt), needed)
            prompt, budget = prompt[: limit - min(needed, 1)], None if needed else 0
        return prompt, limit - len(prompt) if budget is None else budget

    def _too_long(self, prompt: int, budget: int) -> RequestError:
        info = self._info
        bound = "at least " if prompt > info.max_request_tokens else ""  # It may have been tokenized only in part.
        need = f"the request needs {bound}{prompt + budget}: {prompt} in the prompt and {budget} for the output"
        if prompt + budget > info.context_length:
            return RequestError(f"This model's maximum context length is {info.context_length} tokens, but {need}.")
        return RequestError(f"This server's KV cache holds only {info.max_total_tokens} tokens, but {need}.")
