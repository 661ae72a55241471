"""Turns a request's inputs into the engine's requests: tokenizes, checks the lengths and compiles the grammars."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from aserve.api import budgets
from aserve.api.adapters import Adapter, find_adapter
from aserve.api.budgets import MAX_ENTRIES
from aserve.api.grammar import GrammarSpec
from aserve.api.images.placeholders import expand_ids, expand_text, find_spans
from aserve.api.parsing.fields import pack_ids
from aserve.api.served_model import ChatPrompt, ServedModel
from aserve.api.shares import shares_of, size_class_of
from aserve.api.types import GenerateInput, RequestContext, Sample
from aserve.api.workers import Workers
from aserve.errors import RequestError
from aserve.messages import EngineInfo, Grammar, ImageSpan, LogprobParams, ProcessedImage, Request, SamplingParams

if TYPE_CHECKING:
    from aserve.api.images.loading import ImageLoader

_INLINE_CHARS = 256  # Tokenizing this much takes less time than a trip to another thread.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # Keeps the `n` samples of one seed apart from those of the seeds next to it.


class _PreparedPrompt(NamedTuple):
    input: GenerateInput
    token_ids: Sequence[int]
    is_truncated: bool
    max_new_tokens: int
    image_spans: tuple[ImageSpan, ...] = ()


class InputProcessor:
    def __init__(self, served: ServedModel, info: EngineInfo, workers: Workers) -> None:
        self._served = served
        self._info = info
        self._keys = itertools.count()
        self._workers = workers
        self._images: ImageLoader | None = None
        if served.vision:
            from aserve.api.images import loading  # It imports Pillow.

            self._images = loading.ImageLoader(served.settings, served.vision, workers, info.max_request_tokens)

    async def expand_images(self, prompt: ChatPrompt, context: RequestContext) -> str:
        """The text with all its images' tokens, for a request that counts them."""
        if not (prompt.images and self._images):
            return prompt.text
        (images,) = await self._images.load([prompt.images], context.lease)
        return await self._workers.run_text(lambda: expand_text(prompt.text, images, self._served), len(prompt.text))

    async def process(
        self, inputs: Sequence[GenerateInput], context: RequestContext
    ) -> tuple[list[Sample], list[Request]]:
        count = sum(gen_input.options.n for gen_input in inputs)
        if count > MAX_ENTRIES:
            raise RequestError(f"The request asks for {count} samples (prompts times n); the limit is {MAX_ENTRIES}.")
        chars = sum(len(gen_input.prompt) for gen_input in inputs if isinstance(gen_input.prompt, str))
        if self._images and any(gen_input.images for gen_input in inputs):
            images = await self._images.load([gen_input.images for gen_input in inputs], context.lease)
            prompts = await self._workers.run_text(lambda: list(map(self._prepare, inputs, images)), chars)
        elif chars > _INLINE_CHARS:
            prompts = await self._workers.run_text(lambda: list(map(self._prepare, inputs)), chars)
        else:
            prompts = list(map(self._prepare, inputs))
        prompts = _fit_to_memory(prompts, context.lease)
        if pooling := self._served.checkpoint.pooling:
            context.lease.grow(count * pooling.size * budgets.BYTES_PER_POOLED_VALUE, "its vectors")
        size_class = size_class_of(count, prompts[0].token_ids, prompts[0].max_new_tokens)
        shares = shares_of(self._served.settings, context.client, inputs[0].options.scheduling, size_class)

        samples_per_grammar: Counter[GrammarSpec] = Counter()
        for gen_input in inputs:
            if spec := gen_input.options.grammar:
                samples_per_grammar[spec] += gen_input.options.n
        grammars = {spec: await self._start_grammars(spec, count) for spec, count in samples_per_grammar.items()}

        samples: list[Sample] = []
        requests: list[Request] = []
        for prompt in prompts:
            gen_input, options = prompt.input, prompt.input.options
            # Looked up last, with no wait before the submission, so that no unload can come in between.
            served, name = self._served, options.adapter
            adapter = None if name is None else find_adapter(name, served.adapters, served.name)
            logprob_params, extra_keys = _engine_logprob_params(prompt), _extra_keys(prompt, adapter)
            for index in range(options.n):
                sampling = self._sampling_params(prompt, index)
                grammar = grammars[options.grammar].pop() if options.grammar else None
                if gen_input.thinking_budget:
                    grammar = gen_input.thinking_budget.start(grammar)
                key = next(self._keys)
                requests.append(
                    Request(
                        key,
                        prompt.token_ids,
                        sampling,
                        logprob_params,
                        grammar,
                        shares,
                        extra_keys,
                        prompt.image_spans,
                        gen_input.pooling,
                        adapter.id if adapter else None,
                    )
                )
                rid = f"{gen_input.rid}_{index}" if options.n > 1 else gen_input.rid
                samples.append(Sample(len(samples), rid, gen_input, prompt.token_ids, prompt.is_truncated))
        return samples, requests

    def _sampling_params(self, prompt: _PreparedPrompt, sample_index: int) -> SamplingParams:
        asked = prompt.input.options.sampling
        if prompt.input.pooling is not None:  # It samples nothing, and copies would add up over thousands of texts.
            return asked
        stop_token_ids = asked.stop_token_ids
        if prompt.input.options.grammar:  # A complete grammar allows only EOS, so that must stop even under ignore_eos.
            stop_token_ids |= self._served.eos_token_ids
        return replace(
            asked,
            max_new_tokens=prompt.max_new_tokens,
            min_new_tokens=min(asked.min_new_tokens, prompt.max_new_tokens),
            seed=None if asked.seed is None else (asked.seed + sample_index * _SEED_STRIDE) % 2**63,
            stop_token_ids=stop_token_ids,
        )

    async def _start_grammars(self, spec: GrammarSpec, count: int) -> list[Grammar]:
        compiler, seconds = self._served.grammars, self._served.settings.grammar_timeout
        assert compiler is not None  # Without a tokenizer, a grammar is refused while the request is parsed.

        def start() -> list[Grammar]:
            compiled = compiler.compile(spec)
            return [compiled.start() for _ in range(count)]

        if compiler.is_cached(spec):  # A cached grammar must not queue behind slow compilations.
            return await self._workers.run_text(start)
        try:
            return await self._workers.run_grammar(start, seconds)
        except TimeoutError:
            raise RequestError(
                f"The {spec.kind} grammar took over {seconds:g} s to compile (--grammar-timeout)."
            ) from None

    def _prepare(self, gen_input: GenerateInput, images: Sequence[ProcessedImage] = ()) -> _PreparedPrompt:
        options, logprob_params = gen_input.options, gen_input.logprob_params
        all_ids = self._tokenize(gen_input, images)
        max_tokens = options.max_tokens
        if options.max_tokens_may_shrink and len(all_ids) + (max_tokens or 0) > self._info.max_request_tokens:
            max_tokens = None
        token_ids, max_new_tokens = self._fit_to_context(all_ids, max_tokens, options.sampling.min_new_tokens)
        if logprob_params and (logprob_params.prompt_start or 0) > len(token_ids):
            raise RequestError(f"logprob_start_len lies beyond the prompt's {len(token_ids)} tokens.")
        is_truncated, spans = len(token_ids) < len(all_ids), tuple[ImageSpan, ...]()
        if images:
            token = self._served.require_vision("The prompt").image_token_id
            if is_truncated and token_ids.count(token) < sum(image.num_tokens for image in images):
                raise self._too_long(len(all_ids), max_new_tokens)  # Truncating never cuts an image off.
            spans = find_spans(token_ids, [_salted(image, _salt(gen_input)) for image in images], token)
        return _PreparedPrompt(gen_input, token_ids, is_truncated, max_new_tokens, spans)

    def _tokenize(self, gen_input: GenerateInput, images: Sequence[ProcessedImage]) -> Sequence[int]:
        prompt = gen_input.prompt
        if not isinstance(prompt, str):
            return expand_ids(prompt, images, self._served) if images else prompt
        tokenizer = self._served.require_tokenizer("A text prompt")
        prompt = expand_text(prompt, images, self._served) if images else prompt
        ids = tokenizer.encode(prompt, gen_input.add_special_tokens, self._info.max_request_tokens).tolist()
        # Checked like a client's ids, because a tokenizer may know tokens that the model has no embedding for.
        return pack_ids("the tokenized prompt", ids, self._served.vocab_size)

    def _fit_to_context(
        self, prompt: Sequence[int], max_tokens: int | None, min_tokens: int
    ) -> tuple[Sequence[int], int]:
        """The prompt and `max_new_tokens` to run, which together fit both the context and the KV pool."""
        if not prompt:
            raise RequestError("The prompt is empty: it has no tokens.")
        if max_tokens is not None and min_tokens > max_tokens:
            raise RequestError(f"min_tokens is {min_tokens}, which exceeds the limit of {max_tokens} new tokens.")
        limit = self._info.max_request_tokens
        room = limit - len(prompt)
        needed = max(min_tokens, 1) if max_tokens is None else max_tokens
        if needed <= room:
            return prompt, room if max_tokens is None else max_tokens
        if not self._served.settings.allow_auto_truncate:
            raise self._too_long(len(prompt), needed)
        if needed == 0:  # The request only wants the prompt's logprobs.
            return prompt[:limit], 0
        # The output shrinks first, down to one token. Only then does the prompt lose its end.
        prompt = prompt[: limit - 1]
        return prompt, limit - len(prompt)

    def _too_long(self, prompt_tokens: int, new_tokens: int) -> RequestError:
        info, total = self._info, prompt_tokens + new_tokens
        # Tokenizing stops soon after the limit, so the true length of a longer prompt is unknown.
        bound = "at least " if prompt_tokens > info.max_request_tokens else ""
        need = f"the request needs {bound}{total}: {prompt_tokens} in the prompt and {new_tokens} for the output"
        if total > info.context_length:
            return RequestError(f"This model's maximum context length is {info.context_length} tokens, but {need}.")
        return RequestError(f"This server's KV cache holds only {info.max_total_tokens} tokens, but {need}.")


def _engine_logprob_params(prompt: _PreparedPrompt) -> LogprobParams | None:
    """Prompt logprobs begin after `prompt_start`. If no token follows it, the engine is not asked for any."""
    params = prompt.input.logprob_params
    if params and params.prompt_start is not None and params.prompt_start >= len(prompt.token_ids) - 1:
        return replace(params, prompt_start=None)
    return params


def _extra_keys(prompt: _PreparedPrompt, adapter: Adapter | None) -> tuple[tuple[int, bytes], ...]:
    """A salt or an adapter enters the first page's key, and so every later one. An image enters where it begins."""
    salt = _salt(prompt.input) + (b"adapter %d" % adapter.id if adapter else b"")
    images = ((span.start, span.image.key) for span in prompt.image_spans)
    return ((0, salt), *images) if salt else tuple(images)


def _salt(gen_input: GenerateInput) -> bytes:
    scheduling = gen_input.options.scheduling
    if not (scheduling.cache_salt or scheduling.extra_key):
        return b""
    return ascii((scheduling.cache_salt, scheduling.extra_key)).encode()


def _salted(image: ProcessedImage, salt: bytes) -> ProcessedImage:
    """So that the feature cache, too, tells no one what another has sent."""
    return structs.replace(image, key=sha256(image.key + salt).digest()) if salt else image


def _fit_to_memory(prompts: list[_PreparedPrompt], lease: budgets.Lease) -> list[_PreparedPrompt]:
    """Charges what is certain. The output is charged as it comes, but its logprobs must fit in what is free.

    Otherwise requests that ran out of memory would come straight back, and make those that are left run out too.
    """
    samples = repeated = prompt_logprobs = 0
    for gen_input, token_ids, *_ in prompts:
        n, params, grammar = gen_input.options.n, gen_input.logprob_params, gen_input.options.grammar
        grammar_chars = len(grammar.text) + len(grammar.alternative) if grammar else 0
        samples += len(token_ids) * budgets.BYTES_PER_PROMPT_TOKEN
        samples += n * (budgets.BYTES_PER_SAMPLE + grammar_chars * budgets.BYTES_PER_GRAMMAR_CHAR)
        if gen_input.repeats_prompt:
            repeated += n * len(token_ids) * budgets.BYTES_PER_REPLY_TOKEN
        if params and params.prompt_start is not None:
            prompt_logprobs += n * (len(token_ids) - params.prompt_start) * gen_input.logprob_bytes_per_position
    lease.grow(samples, "its samples")
    lease.grow(repeated, "the prompts that its reply repeats")
    lease.grow(prompt_logprobs, "its prompt logprobs")

    fitted, output_logprobs = [], 0
    for prompt in prompts:
        per_token = prompt.input.options.n * prompt.input.logprob_bytes_per_position
        if per_token and prompt.input.options.max_tokens is None:  # The default shrinks, instead of being refused.
            affordable = lease.room // (len(prompts) * per_token)
            prompt = prompt._replace(max_new_tokens=min(prompt.max_new_tokens, max(affordable, 1)))
        output_logprobs += prompt.max_new_tokens * per_token
        fitted.append(prompt)
    lease.check(output_logprobs, "its output logprobs")
    return fitted
