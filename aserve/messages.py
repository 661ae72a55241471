"""What crosses between the event loop and the engine thread. Messages never change once sent."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

LOWEST_LOGPROB = -9999.0
"""Stands for probability zero, which JSON cannot spell."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to pick a request's tokens. The sender has validated every value."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 0.0  # Exactly zero is greedy; otherwise at least 1e-6.
    top_k: int = 0  # Zero keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # The engine knows no other end of sequence.

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1.0)


@dataclass(frozen=True, slots=True)
class LogprobParams:
    """Which logprobs to report beside those of the generated tokens."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_start: int | None = None  # Prompt tokens after this position are scored.


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """Asks for one vector for the whole prompt, and no tokens."""

    second_segment: int | None = None  # In a pair, the position from which the tokens have type 1.


class Grammar(Protocol):
    """One request's position in a grammar. The engine thread owns it; if a call raises, only that request fails."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Set bit `id % 32` of word `id // 32` for each token that may come next, and clear the others."""

    def advance(self, token: int) -> None:
        """Consume a token. The request's stop tokens end the output instead, and must include the grammar's EOS."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens."""


class Share(NamedTuple):
    """Requests that take their turns together, such as one client's."""

    priority: int  # Lower goes first.
    name: Hashable


class ProcessedImage(Struct, frozen=True, array_like=True):
    """An image as the vision tower takes it: resized, and perhaps cut up, but still in 8 bits."""

    key: bytes  # A hash of the rest.
    pixels: bytes
    shape: tuple[int, ...]
    grid: tuple[int, int]  # Rows and columns: of tiles if it has several spans, and otherwise of tokens.
    span_length: int  # Its features take the place of `num_spans` runs of so many tokens.
    num_spans: int = 1

    @property
    def num_tokens(self) -> int:
        return self.num_spans * self.span_length


class ImageSpan(NamedTuple):
    """A run of a prompt's tokens, in whose place the model sees an image's features from `first_feature` on."""

    start: int
    image: ProcessedImage
    first_feature: int = 0

    @property
    def end(self) -> int:
        return self.start + self.image.span_length


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and one sample. Prompt plus budget fits `EngineInfo.max_request_tokens`."""

    key: int  # Made by the server and never reused.
    prompt: Sequence[int]
    sampling: SamplingParams
    logprob_params: LogprobParams | None = None
    grammar: Grammar | None = None
    shares: tuple[Share, ...] = ()  # Those it belongs to, the widest first. With none, it keeps the order of arrival.
    # Whatever decides the KV beside the tokens, such as an adapter or an image, with the position from which it counts.
    extra_keys: tuple[tuple[int, bytes], ...] = ()
    image_spans: tuple[ImageSpan, ...] = ()  # In order. Each image's key is among `extra_keys`.
    pooling: PoolingParams | None = None  # Set if, and only if, the model pools.
    adapter: int | None = None  # As in `LoadAdapter`. It is among `extra_keys` too.


@dataclass(frozen=True, slots=True)
class Submit:
    requests: tuple[Request, ...]


@dataclass(frozen=True, slots=True)
class Abort:
    """Ends requests. Keys that have already finished are ignored."""

    keys: tuple[int, ...]


class FlushCache(Struct, frozen=True, tag=True):
    """Empties the prefix cache, unless requests run."""


PARTLY_WRITTEN = (
    "The device's memory ran out in mid-update; requests wait until it is freed and the update is sent again."
)
STILL_PARTLY_WRITTEN = "The update is written, but not yet all the tensors of the one that failed."


class WeightUpdate(Struct, frozen=True, tag=True, kw_only=True):
    """Overwrites weights, and empties the prefix cache. Unless the engine is paused, running requests end first."""

    abort_all_requests: bool = False
    check_only: bool = False  # Nothing is written. Unless this is refused, the update itself follows.


class UpdateWeights(WeightUpdate, frozen=True):
    """From another checkpoint of the same shape and format."""

    model: str
    revision: str | None = None


class TensorSpec(NamedTuple):
    name: str
    dtype: str  # As torch names it, such as "bfloat16".
    shape: tuple[int, ...]


class UpdateFromTensors(WeightUpdate, frozen=True):
    """The sender withdraws it by emptying `tensors`."""

    specs: tuple[TensorSpec, ...]
    tensors: Any = None  # By name. Only rank 0 has them, and it broadcasts them in the order of `specs`.


class UpdateFromGroup(WeightUpdate, frozen=True):
    """From a trainer's broadcasts, one for each of `specs`."""

    specs: tuple[TensorSpec, ...]
    group_name: str


STILL_JOINING = "The group is not complete yet."


class JoinGroup(Struct, frozen=True, tag=True):
    """Begins to join a trainer's process group. It is sent again for as long as the answer is `STILL_JOINING`."""

    attempt: int  # Tells a new join under the same name from the same one sent again.
    group_name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    timeout: float


class LeaveGroup(Struct, frozen=True, tag=True):
    group_name: str


PAUSE_MODES = ("abort", "retract", "in_place")


class Pause(Struct, frozen=True, tag=True):
    """No step runs until `Continue`. Live requests end, lose their KV and wait, or stay as they are."""

    mode: str


class Continue(Struct, frozen=True, tag=True):
    pass


MEMORY_TAGS = ("kv_cache", "weights", "cuda_graph")


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Refused while requests run. No step runs until every tag has been resumed."""

    tags: tuple[str, ...]


class ResumeMemory(Struct, frozen=True, tag=True):
    tags: tuple[str, ...]


class LoadAdapter(Struct, frozen=True, tag=True):
    adapter: int  # Made by the server and never reused.
    path: str
    pinned: bool = False


class UnloadAdapter(Struct, frozen=True, tag=True):
    """Waits until the adapter's requests have ended. None may be submitted after it."""

    adapter: int


ControlOp = (
    FlushCache
    | UpdateWeights
    | UpdateFromTensors
    | UpdateFromGroup
    | JoinGroup
    | LeaveGroup
    | Pause
    | Continue
    | ReleaseMemory
    | ResumeMemory
    | LoadAdapter
    | UnloadAdapter
)


class Control(Struct, frozen=True, tag=True, array_like=True):
    """Changes the engine between two steps. One `ControlDone` of the same id answers it."""

    id: int
    op: ControlOp


Command = Submit | Abort | Control


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    # Pairs of an int32 token and a float32 logprob. As Python objects they would take fifteen times the memory.
    packed_top: bytes = b""
    packed_requested: bytes = b""

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """(token, logprob), best first."""
        return tuple(struct.iter_unpack("if", self.packed_top))

    @property
    def requested(self) -> tuple[tuple[int, float], ...]:
        """For `LogprobParams.token_ids`, in their order."""
        return tuple(struct.iter_unpack("if", self.packed_requested))


class Prefill(NamedTuple):
    """What became of the prompt."""

    cached_tokens: int
    queue_seconds: float
    logprobs: tuple[TokenLogprobs, ...] = ()
    pooled: bytes = b""  # Its vector in float32, if the request is pooled.


class Finish(NamedTuple):
    reason: Literal["stop", "length", "abort", "error"]
    message: str = ""  # The cause of an error.
    retractions: int = 0


class Output(NamedTuple):
    """One request's share of a step. Exactly one output of each request has `finish`, and it is the last."""

    key: int
    tokens: tuple[int, ...]  # On a "stop" the last one is the token that matched.
    logprobs: tuple[TokenLogprobs, ...] = ()  # One per token, if the request has a `LogprobParams`.
    prefill: Prefill | None = None  # On the first output, unless the request ended before its prompt was done.
    finish: Finish | None = None
    drafted: int = 0  # Drafts that the step verified. All of `tokens` but one were among them.


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # Cache slots that live requests hold.
    busy_seconds: float = 0.0  # Since the start, time in which the device was executing steps.


@dataclass(frozen=True, slots=True)
class StepResult:
    outputs: Sequence[Output]
    load: Load


@dataclass(frozen=True, slots=True)
class ControlDone:
    id: int
    error: str | None = None  # Why nothing was changed.


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """The first event of an engine that started: it is warm and takes commands."""

    context_length: int
    max_total_tokens: int  # For a model without a KV pool, those of one step.
    max_running_requests: int
    plan: Mapping[str, object]  # What really runs, as JSON values.
    memory: Mapping[str, float]  # The budget in GiB.

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.max_total_tokens)


@dataclass(frozen=True, slots=True)
class EngineFailed:
    """The last event of an engine that could not start or has died. Live requests get no further output."""

    error: Exception


Event = EngineInfo | StepResult | ControlDone | EngineFailed
