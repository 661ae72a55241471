"""What every dialect asks for, and what it gets back."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aserve.api.budgets import BYTES_PER_LOGPROB, Lease
from aserve.api.errors import DONE, openai_error_events
from aserve.api.grammar import GrammarSpec
from aserve.api.grammar.thinking_budget import ThinkingBudget
from aserve.api.images.sources import ImageSource
from aserve.messages import LogprobParams, PoolingParams, Prefill, SamplingParams, TokenLogprobs
from aserve.tokenization.detokenize import DetokenizeParams


@dataclass(frozen=True, slots=True)
class RequestContext:
    """What is known of a request apart from its body."""

    lease: Lease
    id: str = ""  # Its X-Request-Id.
    client: Hashable = None  # None for a call from Python.
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    arrival_time: float = field(default_factory=time.monotonic)


class SchedulingParams(NamedTuple):
    """Whose a request is, and how urgent."""

    user: str = ""
    priority: int | None = None
    timeout: float | None = None
    cache_salt: str = ""
    extra_key: str = ""


@dataclass(frozen=True, slots=True)
class GenerationOptions:
    """How to sample and when to stop. Every check that does not need the prompt's length has been made."""

    max_tokens: int | None  # None fills the context.
    sampling: SamplingParams  # `max_new_tokens` is filled in once the prompt's length is known.
    detokenize: DetokenizeParams
    grammar: GrammarSpec | None
    n: int
    scheduling: SchedulingParams
    max_tokens_may_shrink: bool = False  # A `max_tokens` beyond the context means the rest of it, and is no error.
    thinking_budget: int | None = None
    adapter: str | None = None  # The name of a LoRA adapter.


@dataclass(frozen=True, slots=True)
class GenerateInput:
    """One prompt, to be sampled `options.n` times."""

    rid: str
    prompt: str | Sequence[int]
    options: GenerationOptions
    logprob_params: LogprobParams | None = None
    add_special_tokens: bool = True  # False for a chat, whose template writes the special tokens.
    repeats_prompt: bool = False  # Each sample's reply holds the prompt, as text or as ids.
    thinking_budget: ThinkingBudget | None = None  # Set if the options have a budget and the reply may think.
    images: Sequence[ImageSource] = ()  # The prompt has a placeholder for each.
    pooling: PoolingParams | None = None  # Then the prompt is token ids, and its vector is in the sample's `prefill`.

    @property
    def logprobs_per_position(self) -> int:
        """The token's own logprob, the top ones and the requested ones; or none."""
        params = self.logprob_params
        return 1 + params.top + len(params.token_ids) if params else 0

    @property
    def logprob_bytes_per_position(self) -> int:
        """The position itself, with its token, costs as much as one more logprob."""
        return (self.logprobs_per_position + 1) * BYTES_PER_LOGPROB if self.logprob_params else 0


@dataclass(slots=True)
class SpecDecodeStats:
    """Sums over the steps that verified drafts."""

    steps: int = 0
    drafted: int = 0
    tokens: int = 0  # The accepted drafts, and each step's own token.

    def add(self, drafted: int, tokens: int) -> None:
        self.steps += 1
        self.drafted += drafted
        self.tokens += tokens

    @property
    def accept_rate(self) -> float:
        return (self.tokens - self.steps) / max(self.drafted, 1)

    @property
    def accept_length(self) -> float:
        return self.tokens / max(self.steps, 1)


@dataclass(slots=True, eq=False)
class Sample:
    """One of a prompt's `n` outputs. Only the detokenizer changes it, and only `prefill` and `spec_stats`."""

    index: int  # Within its API request: the prompt's number times `n`, plus the sample's.
    rid: str
    input: GenerateInput
    prompt: Sequence[int]
    is_truncated: bool = False
    prefill: Prefill = Prefill(0, 0.0)  # Replaced before the sample's first delta.  # noqa: RUF009
    spec_stats: SpecDecodeStats = field(default_factory=SpecDecodeStats)

    @property
    def is_first_of_prompt(self) -> bool:
        return self.index % self.input.options.n == 0


class FinishInfo(NamedTuple):
    reason: str  # stop, length or abort.
    matched: int | str | None  # The stop token or text.
    e2e_latency: float
    retractions: int
    weight_version: str  # As it ended. An update may come before its reply is written.


@dataclass(slots=True)
class Delta:
    """What a sample has gained since the handler last took its output."""

    sample: Sample
    tokens: list[int]
    token_texts: list[str]  # The text that each token released.
    logprobs: list[TokenLogprobs]
    completion_tokens: int = 0  # The sample's tokens so far, these included.
    finish: FinishInfo | None = None

    @property
    def is_first(self) -> bool:
        return self.completion_tokens == len(self.tokens)

    @property
    def text(self) -> str:
        return "".join(self.token_texts)


class ApiRequest:
    """One request in some dialect: its inputs, and how to serialize their output."""

    inputs: Sequence[GenerateInput]
    stream: bool = False
    stream_interval: int | None = None  # Tokens in an event, if the client chose.

    def serialize_delta(self, delta: Delta) -> bytes:
        """Server-sent events for one delta. The delta may be recycled afterwards, so nothing may keep it."""
        raise NotImplementedError

    def serialize_end(self) -> bytes:
        """The events that end a stream."""
        return DONE

    def serialize_error(self, error: Exception) -> bytes:
        """The events that end a stream which has failed."""
        return openai_error_events(error)

    def serialize_response(self, deltas: list[Delta]) -> object:
        """The reply, from one delta for each sample, in order."""
        raise NotImplementedError
