"""What every dialect asks for, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aserve.api.grammar import GrammarSpec
from aserve.api.metrics import Acceptance
from aserve.api.text import TextRules
from aserve.messages import Prefill, Sampling, Scoring, TokenScore


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools in the form that chat templates take."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False
    opens_reply: bool = True  # Unless the final message is continued.


@dataclass(frozen=True, slots=True)
class Options:
    """Checked in every way that does not depend on the prompt."""

    max_tokens: int | None  # None fills the context.
    sampling: Sampling  # Its budget is set once the prompt's length is known.
    text: TextRules
    grammar: GrammarSpec | None
    n: int


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, to be sampled `options.n` times."""

    rid: str
    prompt: str | Sequence[int]
    options: Options
    scoring: Scoring | None = None
    add_special_tokens: bool = True  # A chat template writes its own.
    repeats_prompt: bool = False  # Each sample's reply holds the prompt, as text or as ids.


@dataclass(slots=True, eq=False)
class Sample:
    index: int  # Within its call, prompt-major.
    rid: str
    job: Job
    prompt: Sequence[int]
    is_truncated: bool = False
    prefill: Prefill = Prefill(0, 0.0)  # Replaced before the sample's first delta.  # noqa: RUF009
    acceptance: Acceptance = field(default_factory=Acceptance)

    @property
    def leads_its_prompt(self) -> bool:
        return self.index % self.job.options.n == 0


class Ending(NamedTuple):
    reason: str  # stop, length or abort.
    matched: int | str | None  # The stop token or text.
    seconds: float
    retractions: int


@dataclass(slots=True)
class Delta:
    """What a sample has gained since its reader last looked."""

    sample: Sample
    tokens: list[int]
    pieces: list[str]  # The text that each token released.
    scores: list[TokenScore]
    total: int = 0  # The sample's tokens so far, these included.
    ending: Ending | None = None

    @property
    def is_first(self) -> bool:
        return self.total == len(self.tokens)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


DONE = b"data: [DONE]\n\n"


class Call:
    """One request in some dialect: its jobs, and the way to word their output."""

    jobs: Sequence[Job]
    stream: bool = False
    interval: int | None = None  # Tokens in an event, if the client chose.

    def events(self, delta: Delta) -> bytes:
        """The delta may be emptied and used again afterwards, so nothing may keep it."""
        raise NotImplementedError

    def last_events(self) -> bytes:
        return DONE

    def whole(self, deltas: list[Delta]) -> object:
        """The reply, from one delta for each sample, in order."""
        raise NotImplementedError
