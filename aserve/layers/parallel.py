"""Tensor parallelism as a layer sees it: which shard of a weight is this rank's, and how the ranks' results join."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.launch import cdiv, custom_op

ROWS, COLUMNS = -2, -1
_VOCAB_ALIGNMENT = 8  # cuBLAS is slower when out_features is no multiple of it.


class IndivisibleError(StartError):
    """The model cannot be split among this many ranks. The message is a clause."""


class Communicator(Protocol):
    """Collectives on contiguous tensors. They work in place, and on a GPU they are queued on the current stream."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """`out` receives the rows of each rank's `x` in turn."""

    def broadcast(self, x: Tensor) -> None:
        """From rank 0."""


thread_communicator: ContextVar[Communicator] = ContextVar("thread_communicator")
"""A custom op cannot take a communicator as an argument, so each engine sets its own here, on its thread."""


@custom_op("x")
def all_reduce(x: Tensor) -> None:
    thread_communicator.get().all_reduce(x)


@dataclass(frozen=True)
class Shard:
    """The spans that a rank keeps of dimension `dim` of a stored tensor, which has `whole` entries there."""

    whole: int
    spans: tuple[range, ...]
    dim: int = ROWS

    @classmethod
    def of(cls, size: "int | Shard") -> "Shard":
        """A plain size stands for a dimension that every rank keeps whole."""
        return size if isinstance(size, Shard) else cls(size, (range(size),))

    @property
    def sizes(self) -> list[int]:
        return [len(span) for span in self.spans]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def columns(self) -> "Shard":
        """The same spans of the last dimension."""
        return self.along(COLUMNS)

    def along(self, dim: int) -> "Shard":
        return replace(self, dim=dim)

    def in_blocks(self, size: int) -> "Shard":
        """For a tensor that has one entry for each `size` of this one's, such as its scales."""
        spans = tuple(range(span.start // size, span.stop // size) for span in self.spans)
        return replace(self, whole=self.whole // size, spans=spans)

    def deinterleave(self, sizes: list[int]) -> "Shard":
        """For one span that repeats parts of these sizes: all the first parts, then all the second, and so on."""
        (span,) = self.spans
        starts = zip(accumulate(sizes, initial=0), sizes, strict=False)
        spans = (range(at + start, at + start + size) for start, size in starts for at in span[:: sum(sizes)])
        return replace(self, spans=tuple(spans))

    def __add__(self, other: "Shard") -> "Shard":
        """For two tensors that are stored as one, such as `gate_up_proj`."""
        whole = self.whole + other.whole
        if self.spans == (range(self.whole),) and other.spans == (range(other.whole),):
            return Shard.of(whole)
        shifted = tuple(range(self.whole + span.start, self.whole + span.stop) for span in other.spans)
        return Shard(whole, self.spans + shifted)

    def chunk(self, count: int) -> list["Shard"]:
        """Equal parts of a shard of one span."""
        (span,) = self.spans
        size = len(span) // count
        return [replace(self, spans=(span[index * size : (index + 1) * size],)) for index in range(count)]

    def select(self, stored: Tensor) -> Tensor:
        """Checkpoints are memory-mapped, so only the bytes of these spans are read."""
        before = (slice(None),) * (self.dim % stored.dim())
        parts = [stored[(*before, slice(span.start, span.stop, span.step))] for span in self.spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)


@dataclass(frozen=True)
class TPGroup:
    """The ranks that hold one model between them. Without a communicator, a rank does only its own share."""

    rank: int = 0
    size: int = 1
    communicator: Communicator | None = None

    def shard(self, count: int, what: str, rows_each: int = 1) -> Shard:
        """An equal share of `count` things, such as heads. `what` names them in the refusal."""
        if count % self.size:
            raise IndivisibleError(f"{count} {what} do not divide among {self.size} ranks")
        rows = count // self.size * rows_each
        return Shard(count * rows_each, (range(self.rank * rows, (self.rank + 1) * rows),))

    def shard_blocks(self, count: int, block: int, what: str) -> Shard:
        """A share of whole blocks, as nearly equal as they allow."""
        blocks = count // block
        if blocks < self.size:
            raise IndivisibleError(f"{count} {what} make fewer than {self.size} blocks of {block}")
        first, end = (rank * blocks // self.size * block for rank in (self.rank, self.rank + 1))
        return Shard(count, (range(first, end),))

    def shard_or_replicate(self, count: int, what: str, rows_each: int) -> Shard:
        """Where there are fewer KV heads than ranks, neighbouring ranks hold the same one."""
        if self.size % count:
            return self.shard(count, what, rows_each)
        return TPGroup(self.rank * count // self.size, count).shard(count, what, rows_each)

    def shard_vocab(self, vocab_size: int) -> tuple[Shard, int]:
        """This rank's tokens, and the number of rows that every rank pads them to."""
        padded = vocab_size if self.size == 1 else cdiv(vocab_size, self.size * _VOCAB_ALIGNMENT) * _VOCAB_ALIGNMENT
        first, end = (min(rank * padded, vocab_size) for rank in (self.rank, self.rank + 1))
        return Shard(vocab_size, (range(first, end),)), padded

    def on_first_rank(self, addend: Tensor | None) -> Tensor | None:
        """For a residual or a bias, which only one rank may add before the all-reduce."""
        return None if self.rank else addend

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.communicator is not None:
            all_reduce(x)
        return x

    def all_gather_logits(self, logits: Tensor, vocab_size: int) -> Tensor:
        """From each rank's [tokens, padded shard] to [tokens, vocab_size]."""
        if self.communicator is not None:
            gathered = logits.new_empty((self.size * len(logits), logits.shape[1]))
            self.communicator.all_gather(gathered, logits)
        elif self.size == 1:
            return logits
        else:
            gathered = logits.repeat(self.size, 1)
        return gathered.view(self.size, *logits.shape).transpose(0, 1).flatten(1)[:, :vocab_size].contiguous()


SINGLE_RANK = TPGroup()
