"""What a layer needs from attention, what a step looks like on the device, and what a back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Attend(Protocol):
    """From queries [tokens, heads, head_dim] and a layer's cache to [tokens, heads, v_head_dim].

    `sinks` [heads] is each head's logit for a key without a value.
    """

    def __call__(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor: ...


class CacheSpec(NamedTuple):
    """What a layer stores for each token. A scale or a soft cap is not part of it, and so makes no new cache group."""

    kv_heads: int
    head_dim: int
    latent: bool
    dtype: torch.dtype
    window: int | None

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Keys, then values unless they are part of the keys."""
        return (1 if self.latent else 2, self.kv_heads, page_size, self.head_dim)

    @property
    def token_size(self) -> int:
        """In elements."""
        return torch.Size(self.page_shape(1)).numel()


@dataclass(frozen=True)
class AttentionSpec:
    """Layers with equal specs, in one cache group, share a back end and its metadata for each step."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    scale: float
    window: int | None = None  # Keys that a query sees, its own included.
    softcap: float | None = None
    latent: bool = False  # MLA: the value is the start of the key, so only keys are stored.
    fp8_kv_cache: bool = False  # Keys and values are stored as 8-bit floats, unscaled.
    sinks: bool = False
    bidirectional_images: bool = False  # An image's token also sees the later ones of its span.
    top_k: int | None = None  # Sparse attention: the most keys that a query reads.

    @property
    def is_indexer(self) -> bool:
        """Then it has keys and no values, and only selects what sparse attention reads."""
        return not self.v_head_dim

    @property
    def cache_spec(self) -> CacheSpec:
        dtype = torch.float8_e4m3fn if self.fp8_kv_cache else self.dtype
        return CacheSpec(self.kv_heads, self.head_dim, self.latent, dtype, self.window)

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return (pages, *self.cache_spec.page_shape(page_size))

    def split(self, cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each [pages, kv_heads, page_size, dim]."""
        return (cache[:, 0], cache[:, 0, ..., : self.v_head_dim]) if self.latent else cache.unbind(1)


class KVCache:
    """One layer's view of the KV pool. The engine fills it in once the pool is allocated."""

    group: int
    storage: Tensor  # [pages, *page_shape]. Each page is contiguous, but the pages may lie apart.
    page_table: Tensor  # [rows, pages], that of its cache group.

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec


class AttentionLayer(NamedTuple):
    spec: AttentionSpec
    cache: KVCache  # Several layers may read one.
    sinks: Tensor | None = None


class StateCache:
    """One recurrent layer's view of the KV pool. The engine fills it in once the pool is allocated."""

    storage: Tensor  # [pages, elements], in float32.
    page_table: Tensor  # [rows, slots, pages]. A request has several slots for states; see `RecurrentGroup`.
    slot_positions: Tensor  # [rows, slots]

    def __init__(self, size: int, row_size: int) -> None:
        """A state has `size` elements, and is cut into pages only at multiples of `row_size`."""
        self.size = size
        self.row_size = row_size


class Run(NamedTuple):
    """Consecutive tokens of one request."""

    offset: int  # Of the first, among the step's tokens.
    row: int
    start: int  # Its position.
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def split(self, most: int) -> Iterator["Run"]:
        for done in range(0, self.size, most):
            yield Run(self.offset + done, self.row, self.start + done, min(most, self.size - done))


@dataclass(slots=True)
class Layout:
    """The host's view of a step. The fields are those of `Step`, so with drafts a decode's start is only a bound."""

    num_decodes: int
    rows: list[int]
    starts: list[int]
    counts: list[int]
    page_tables: NDArray[np.int32]  # The host's copy of `Batch.page_tables`.
    has_images: bool = False

    @property
    def num_decode_tokens(self) -> int:
        return sum(self.counts[: self.num_decodes])

    def runs(self) -> list[Run]:
        return list(map(Run, accumulate(self.counts, initial=0), self.rows, self.starts, self.counts))

    def decodes(self) -> list[Run]:
        return self.runs()[: self.num_decodes]

    def chunks(self) -> list[Run]:
        return self.runs()[self.num_decodes :]


class ImageInputs(NamedTuple):
    """What a model with a vision tower reads in every step with chunks. For text, all but `features` hold zeros."""

    mask: Tensor  # [tokens, 1]: the tokens that stand for features.
    features: Tensor  # [levels, tokens, hidden_size]: the input embeddings, then DeepStack's for each first layer.
    span_ends: Tensor | None  # [tokens]: the position after each one's span, if any layer attends both ways.
    mrope_offsets: Tensor | None  # [tokens, rotary pairs]: added to the rotary positions, beside `Batch.rope_offsets`.


def _unbound(layer: AttentionLayer, queries: Tensor) -> Tensor:
    raise RuntimeError("The batch has not been bound to its attention back ends.")


@dataclass
class Batch:
    """A step on the device: the decodes' tokens first, then prompt chunks, then padding.

    Padding has row 0, whose pages are all the scratch page 0. Its activations may be anything, NaN included.
    """

    tokens: Tensor
    positions: Tensor
    rows: Tensor  # Each token's row of the page tables.
    page_tables: Tensor  # [cache groups, rows, pages]. Entries that a window has passed name the scratch page.
    chunk_bounds: Tensor  # Token offsets; the first is the number of decode tokens, and unused ones repeat the last.
    common_prefixes: Tensor  # [3, decode tokens]: the keys shared, and the first and the end of the tokens that share.
    max_decodes: int  # In tokens. Both bounds hold for every replay of a graph, and are exact in an eager step.
    max_chunks: int
    captured: bool  # If so, work on the device must not depend on `layout`.
    layout: Layout
    attend: Callable[[AttentionLayer, Tensor], Tensor] = _unbound  # Takes the queries, after the cache is written.
    memo: dict[object, Any] = field(default_factory=dict)  # What is worked out once for all layers, by owner.
    # With drafts, a recurrent state lags behind: for each decode token, the positions that its request's state covers.
    state_lengths: Tensor | None = None
    commits_state: bool = True  # False where even a decode's first token is a draft.
    rope_offsets: Tensor | None = None  # [rows]: with M-RoPE, a token's rotary position less its position.
    images: ImageInputs | None = None
    logits_indices: Tensor | None = None  # If given, nothing reads the other tokens' final hidden states.

    def span_ends(self, spec: AttentionSpec) -> Tensor | None:
        """For such layers, the position up to which each token sees later keys. None if they are causal."""
        return self.images.span_ends if self.images and spec.bidirectional_images else None


@dataclass(frozen=True)
class Limits:
    device: torch.device
    page_size: int
    max_requests: int
    context_length: int
    drafts: int = 0  # A decode has up to this many more tokens, and begins up to this far before its layout's start.


class Backend(ABC):
    name: ClassVar[str]
    captures_decode: ClassVar[bool] = False
    captures_prefill: ClassVar[bool] = False

    def __init__(self, spec: AttentionSpec, limits: Limits, cache_group: int = 0) -> None:
        self.spec = spec
        self.limits = limits
        self.cache_group = cache_group

    @classmethod
    def refusal(cls, spec: AttentionSpec, limits: Limits) -> str | None:
        """Why this back end cannot serve such layers, as a clause."""
        return None

    def build_metadata(self, batch: Batch) -> None:  # noqa: B027
        """Work on the host before each launch or replay, for back ends that need the lengths there.

        A draft's own passes skip it, since the host does not know their lengths.
        """

    @abstractmethod
    def bind(self, batch: Batch) -> Attend:
        """Work on the device that all layers of a step share. It is part of a captured step."""
