"""The prompt, sampling and stopping fields, which all dialects share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from aserve.api.adapters import read_adapter_name
from aserve.api.budgets import MAX_CHARS, MAX_ENTRIES, MAX_STOPS, MAX_TOP_LOGPROBS
from aserve.api.images.sources import ImageSource
from aserve.api.parsing.constraints import read_grammar
from aserve.api.parsing.fields import Fields, invalid, pack_ids
from aserve.api.served_model import ServedModel
from aserve.api.types import GenerationOptions, SchedulingParams
from aserve.errors import RequestError
from aserve.messages import SamplingParams
from aserve.tokenization.detokenize import DetokenizeParams
from aserve.tokenization.stop_regex import StopRegexCompiler

_GREEDY_BELOW = 1e-6
_LONGEST_TIMEOUT = 1e9
_SMALLEST_FACTOR = 1e-6  # Keeps a quotient finite, and a product above zero, in float32.
_LARGEST_BIAS = 1e9  # Outweighs any logit, yet stays finite when divided by the smallest temperature.

UNSUPPORTED = {
    "image_data": "this field here (send images in a message, or to /generate)",
    "video_data": "video",
    "audio_data": "audio",
    "audio": "audio",
    "input_embeds": "embeddings as input",
    "prompt_embeds": "embeddings as input",
    "session_params": "sessions",
    "return_hidden_states": "returning hidden states",
    "return_routed_experts": "returning expert routes",
    "custom_logit_processor": "custom logit processors",
    "logits_processors": "custom logit processors",
    "use_beam_search": "beam search",
    "suffix": "filling in the middle",
    "bad_words": "banning words (use logit_bias)",
    "allowed_token_ids": "lists of allowed tokens (use logit_bias or a grammar)",
    "truncate_prompt_tokens": "truncating on request (see --allow-auto-truncate)",
    "prompt_logprobs": "this spelling of prompt logprobs (use echo with logprobs)",
    "guided_whitespace_pattern": "choosing a grammar's white space",
    "functions": "the older form of tools",
    "web_search_options": "web search",
    "mcp_servers": "tools that run on the server",
}
UNSUPPORTED_OUTSIDE_CHATS = UNSUPPORTED | {"thinking_token_budget": "a thinking budget outside a chat"}


def read_options(
    fields: Fields,
    served: ServedModel,
    default_max_tokens: int | None,
    defaults: Mapping[str, float] | None = None,
    regex_compiler: StopRegexCompiler | None = None,
) -> GenerationOptions:
    """A request that has several sets of options passes the same `regex_compiler` for each."""
    served.require_generation()
    max_tokens_name = fields.resolve_alias("max_completion_tokens", "max_tokens", "max_new_tokens")
    return GenerationOptions(
        max_tokens=fields.integer(max_tokens_name, default_max_tokens, low=0),
        sampling=_read_sampling(fields, served, {**(defaults or {}), **served.sampling_overrides}),
        detokenize=_read_detokenize_params(fields, served, regex_compiler or StopRegexCompiler()),
        grammar=read_grammar(fields, served),
        n=fields.integer("n", 1, low=1, high=MAX_ENTRIES),
        scheduling=read_scheduling(fields, SchedulingParams()),
        adapter=read_adapter_name(fields, served.settings),
    )


def read_scheduling(fields: Fields, defaults: SchedulingParams) -> SchedulingParams:
    timeout = fields.number("timeout", 0.0, low=0.0, high=_LONGEST_TIMEOUT)
    return SchedulingParams(
        user=_read_user(fields) or defaults.user,
        priority=fields.integer("priority", defaults.priority),
        timeout=timeout or defaults.timeout,
        cache_salt=_read_label(fields, "cache_salt") or defaults.cache_salt,
        extra_key=_read_label(fields, "extra_key") or defaults.extra_key,
    )


def _read_user(fields: Fields) -> str:
    """OpenAI's fields, or Anthropic's. Clients put numbers and objects there too, and any of them tells users apart."""
    user = fields.get(fields.resolve_alias("user", "safety_identifier"))
    if user is None and isinstance(fields.get("metadata"), dict):
        user = fields.child("metadata").get("user_id")
    return "" if user is None else str(user)[:MAX_CHARS]


def read_chat_options(fields: Fields, served: ServedModel) -> GenerationOptions:
    budget = fields.integer("thinking_token_budget", -1, low=-1)  # vLLM's -1 is no limit.
    options = read_options(fields, served, None, served.chat_defaults)
    return replace(options, thinking_budget=None if budget < 0 else budget)


def read_top_logprobs(fields: Fields, name: str, served: ServedModel) -> int:
    return min(fields.integer(name, 0, low=0, high=MAX_TOP_LOGPROBS), served.vocab_size)


def read_rid(fields: Fields, prefix: str = "") -> str:
    return _read_label(fields, "rid") or prefix + os.urandom(16).hex()


def read_model_name(fields: Fields) -> str | None:
    return _read_label(fields, "model")


def _read_label(fields: Fields, name: str) -> str | None:
    """Every streamed event or sample repeats this string, so its length is bounded."""
    label = fields.string(name)
    if label and len(label) > MAX_CHARS:
        raise fields.invalid(name, f"at most {MAX_CHARS} characters long")
    return label


def read_image_data(value: object, field: str, served: ServedModel) -> list[ImageSource]:
    """One prompt's `image_data`: an image, or a list of them."""
    given = (
        {f"{field}[{i}]": item for i, item in enumerate(value)} if isinstance(value, list | tuple) else {field: value}
    )
    sources = [
        ImageSource(path, item.get("url") if isinstance(item, dict) else item)
        for path, item in given.items()
        if item is not None
    ]
    if sources:
        served.require_vision(field)
    return sources


def read_prompts(fields: Fields, name: str, served: ServedModel) -> tuple[list[str | Sequence[int]], bool]:
    """The prompts in a field that holds a text, a list of ids or a batch of these, and whether it was a batch."""
    value = fields.get(name)
    is_batch = isinstance(value, list) and bool(value) and isinstance(value[0], str | list)
    prompts = fields.items(name, MAX_ENTRIES) if is_batch else [value]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise fields.invalid(name, "a string, a list of token ids, or a list of either")
    return [p if isinstance(p, str) else pack_ids(name, p, served.vocab_size) for p in prompts], is_batch


def _read_sampling(fields: Fields, served: ServedModel, defaults: Mapping[str, float]) -> SamplingParams:
    temperature = fields.number("temperature", defaults.get("temperature", 1.0), low=0)
    top_k = fields.integer("top_k", int(defaults.get("top_k", 0)), low=-1)
    top_p = fields.number("top_p", defaults.get("top_p", 1.0), 0, 1)
    repetition_penalty = fields.number("repetition_penalty", defaults.get("repetition_penalty", 1.0), 0, 2)
    if top_p == 0:
        raise fields.invalid("top_p", "above 0")
    if repetition_penalty == 0:
        raise fields.invalid("repetition_penalty", "above 0")
    stop_ids = fields.ids("stop_token_ids", served.vocab_size, MAX_ENTRIES)
    return SamplingParams(
        max_new_tokens=0,
        min_new_tokens=fields.integer(fields.resolve_alias("min_tokens", "min_new_tokens"), 0, low=0),
        temperature=0.0 if temperature < _GREEDY_BELOW or top_k == 1 else temperature,
        top_k=top_k if 0 < top_k < served.vocab_size else 0,
        top_p=max(top_p, _SMALLEST_FACTOR),
        min_p=fields.number("min_p", defaults.get("min_p", 0.0), 0, 1),
        seed=fields.integer(fields.resolve_alias("seed", "sampling_seed")),
        frequency_penalty=fields.number("frequency_penalty", 0.0, -2, 2),
        presence_penalty=fields.number("presence_penalty", 0.0, -2, 2),
        repetition_penalty=max(repetition_penalty, _SMALLEST_FACTOR),
        logit_bias=_read_bias(fields.child("logit_bias"), served.vocab_size),
        stop_token_ids=frozenset() if fields.flag("ignore_eos") else served.eos_token_ids.union(stop_ids),
    )


def _read_bias(biases: Fields, vocab_size: int) -> tuple[tuple[int, float], ...]:
    if len(biases.values) > MAX_ENTRIES:
        raise RequestError(f"logit_bias has {len(biases.values)} entries, and the limit is {MAX_ENTRIES}.")
    by_token = {}
    for key in biases.values:
        digits = str(key).strip()
        if not (digits.isdecimal() and len(digits) < 12 and int(digits) < vocab_size):
            raise invalid("Each key of logit_bias", f"a token id from 0 to {vocab_size - 1}", key)
        by_token[int(digits)] = max(-_LARGEST_BIAS, min(biases.number(key, 0.0), _LARGEST_BIAS))
    return tuple(by_token.items())


def _read_detokenize_params(fields: Fields, served: ServedModel, regex_compiler: StopRegexCompiler) -> DetokenizeParams:
    fields.flag("spaces_between_special_tokens")  # Accepted and ignored: the detokenizer never adds such spaces.
    stops = _read_stops(fields, fields.resolve_alias("stop", "stop_sequences"), served)
    return DetokenizeParams(
        stop_strings=stops,
        stop_regexes=tuple(map(regex_compiler.compile, _read_stops(fields, "stop_regex", served))),
        no_stop_trim=fields.flag(fields.resolve_alias("no_stop_trim", "include_stop_str_in_output")),
        skip_special_tokens=fields.flag("skip_special_tokens", True),
        kept_tokens=served.tokenizer.special_ids_of(stops) if served.tokenizer else frozenset(),
    )


def _read_stops(fields: Fields, name: str, served: ServedModel) -> tuple[str, ...]:
    stops = tuple(filter(None, fields.strings(name, MAX_STOPS)))
    if stops:
        served.require_tokenizer(fields.path(name))
        if max(map(len, stops)) > MAX_CHARS:
            raise RequestError(f"Each entry of {fields.path(name)} may have at most {MAX_CHARS} characters.")
    return stops
