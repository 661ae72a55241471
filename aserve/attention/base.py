"""What a layer needs from attention, what a step looks like, and what a back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

Attend = Callable[[Tensor, Tensor], Tensor]
"""From queries [tokens, heads, key width] and a layer's cache to [tokens, heads, value width]."""


@dataclass(frozen=True)
class AttentionSpec:
    """Layers with equal specs share a back end and its preparation for each step."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    scale: float
    window: int | None = None  # Keys that a query sees, its own included.
    softcap: float | None = None
    latent: bool = False  # The value is the start of the key, so only keys are stored.
    fp8_kv_cache: bool = False  # Keys and values are stored as 8-bit floats, unscaled.

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_kv_cache else self.dtype

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return (pages, 1 if self.latent else 2, self.kv_heads, page_size, self.head_dim)

    @property
    def token_bytes(self) -> int:
        return torch.Size(self.cache_shape(1, 1)).numel() * self.cache_dtype.itemsize

    def split(self, cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each [pages, KV heads, page size, width]."""
        return (cache[:, 0], cache[:, 0, ..., : self.v_head_dim]) if self.latent else cache.unbind(1)


class Layout(Protocol):
    """The host's view of a step, with one entry for each request. The first `decodes` have one token each."""

    decodes: int
    rows: list[int]
    starts: list[int]  # The position of its first token. With speculation, only a bound for decodes.
    counts: list[int]
    pages: list[list[int]]  # May go on past the step's last token.


@dataclass
class PlainLayout:
    """For a batch that is no step of the planner's."""

    decodes: int
    rows: list[int]
    starts: list[int]
    counts: list[int]
    pages: list[list[int]]


@dataclass
class Batch:
    """A step on the device: decodes first, then prompt chunks, then padding.

    Padding has row 0, whose pages are all the scratch page 0. Its activations may be anything, NaN included.
    """

    tokens: Tensor
    positions: Tensor
    rows: Tensor  # Each token's row of the page table.
    page_table: Tensor
    chunk_bounds: Tensor  # Token offsets; the first is the number of decodes, and unused ones repeat the last.
    common_prefixes: Tensor  # Per decode: shared prefix length, and the first and the end of the decodes that share it.
    max_decodes: int  # Bounds that hold for every replay of a graph, and the exact counts in an eager step.
    max_chunks: int
    captured: bool  # If so, work on the device must not depend on `layout`.
    layout: Layout
    attend: Sequence[Attend] = ()  # One for each distinct spec of the model.
    memo: dict[object, Any] = field(default_factory=dict)  # What is worked out once for all layers, by owner.


@dataclass(frozen=True)
class Limits:
    device: torch.device
    page_size: int
    max_requests: int
    context_length: int
    drafts: int = 0  # A request has up to this many more decodes, each up to this far before its layout's start.


class Backend(ABC):
    name: ClassVar[str]
    captures_decode: ClassVar[bool] = False
    captures_prefill: ClassVar[bool] = False

    def __init__(self, spec: AttentionSpec, limits: Limits) -> None:
        self.spec = spec
        self.limits = limits

    @classmethod
    def refusal(cls, spec: AttentionSpec, limits: Limits) -> str | None:
        """Why this back end cannot serve such layers, as a clause."""
        return None

    def plan(self, batch: Batch) -> None:  # noqa: B027
        """Work on the host before each launch or replay, for back ends that need the lengths there.

        A batch whose lengths the host does not know is bound without it.
        """

    @abstractmethod
    def bind(self, batch: Batch) -> Attend:
        """Work on the device that all layers of a step share. It is part of a captured step."""
