"""One step of the model, as plain data. It is all that a rank needs to run its share."""

from msgspec import Struct, field

from aserve.messages import LogprobParams, ProcessedImage

MAX_CHUNKS = 64
"""Prompt chunks in one step."""


class Penalties(Struct, frozen=True, array_like=True):
    """What changes a request's logits on the device."""

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_length: int = 0  # Counting the prompt. Before it, `stop_token_ids` are banned.
    stop_token_ids: frozenset[int] = frozenset()
    output: list[int] = []  # So far, if the request was retracted.


class RowInit(Struct, frozen=True, array_like=True):
    """What the runner keeps about a request for as long as it has its row."""

    row: int
    max_length: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logprob_params: LogprobParams | None = None
    penalties: Penalties | None = None
    has_grammar: bool = False
    rope_offset: int = 0  # With M-RoPE, a token's rotary position less its position, after the last image.
    second_segment: int | None = None  # As in `PoolingParams`.
    adapter: tuple[int, int] | None = None  # Its LoRA adapter, and that adapter's slot on the device.


class PromptLogprobs(Struct, frozen=True, array_like=True):
    """Asks for the logprobs of `targets` under the logits of the step's tokens from `offset` on."""

    entry: int
    offset: int
    targets: list[int]


class ImageSlice(Struct, frozen=True, array_like=True):
    """Puts `count` of an image's features in the place of the step's tokens from `offset` on."""

    key: bytes
    offset: int
    first_feature: int
    count: int
    span_end: int  # The position after the span's last token.
    evicted: list[bytes] = []  # The images whose features the runner drops first.
    to_encode: ProcessedImage | None = None  # Unless the runner has its features.


class MRopeOffsets(Struct, frozen=True, array_like=True):
    """For the step's tokens from `offset` on, what to add to their rotary positions beside their row's offset."""

    offset: int
    values: bytes  # [tokens, 3] in int32: time, row and column.


class Step(Struct, tag=True, array_like=True):
    """There are no phases: entry i runs `counts[i]` tokens of the request in `rows[i]`, from position `starts[i]` on.

    Decodes come first, then prompt chunks that reach the end of their prompt, then chunks that stop short of it.

    A decode runs the token that the step before samples, and then any drafts. Only the device knows those tokens yet.
    With drafts it also decides their positions, and `starts` assumes that the step before accepts everything.
    """

    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    num_decodes: int = 0
    num_sampled: int = 0  # The first entries sample (a decode at each token, a chunk at its last), or are pooled.
    prompt_tokens: bytearray = field(default_factory=bytearray)  # Those of all chunks, as int32.
    next_prompt_tokens: list[int] = []  # For each chunk that stops short, the token after it. Draft heads read it.

    admitted: list[RowInit] = []
    page_edits: list[list[int]] = []  # By cache group: flat triples of row, index in the page table, and page.
    common_prefixes: list[tuple[int, int, int]] = []  # A range of the step's decode tokens, and the keys they share.
    prompt_logprobs: list[PromptLogprobs] = []
    num_drafts: int = 0  # To make for each sampled request when the step ends.
    images: tuple[ImageSlice, ...] = ()
    mrope_offsets: tuple[MRopeOffsets, ...] = ()

    @property
    def num_tokens(self) -> int:
        return sum(self.counts)

    @property
    def num_chunks(self) -> int:
        return len(self.rows) - self.num_decodes

    @property
    def sample_counts(self) -> list[int]:
        """The rows of logits that each sampled entry takes."""
        return self.counts[: self.num_decodes] + [1] * (self.num_sampled - self.num_decodes)
