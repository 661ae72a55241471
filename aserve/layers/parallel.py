"""Tensor parallelism as a layer sees it: which part of a weight is this rank's, and how the parts' results join."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.launch import cdiv, custom_op

ROWS, COLUMNS = -2, -1
_ROW_ALIGNMENT = 8  # cuBLAS is slower on products whose width is no multiple of it.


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
"""How compiled blocks find their link, which cannot be an operator's argument. Each engine sets it on its thread."""


@custom_op("x")
def sum_over_ranks(x: Tensor) -> None:
    thread_communicator.get().all_reduce(x)


@dataclass(frozen=True)
class Shard:
    """The spans that a rank keeps of one dimension of a stored tensor, which has `whole` entries there."""

    whole: int
    spans: tuple[range, ...]
    dim: int = ROWS

    @classmethod
    def of(cls, size: "int | Shard") -> "Shard":
        return size if isinstance(size, Shard) else cls(size, (range(size),))

    @property
    def sizes(self) -> list[int]:
        return [len(span) for span in self.spans]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def columns(self) -> "Shard":
        return replace(self, dim=COLUMNS)

    def __add__(self, other: "Shard") -> "Shard":
        """For two tensors that are stored as one."""
        whole = self.whole + other.whole
        if self.size + other.size == whole:
            return Shard.of(whole)
        return Shard(whole, (*self.spans, *(range(self.whole + s.start, self.whole + s.stop) for s in other.spans)))


@dataclass(frozen=True)
class TPGroup:
    """The ranks that hold one model between them. Without a link, a rank does its own share and nothing else."""

    rank: int = 0
    size: int = 1
    communicator: Communicator | None = None

    def cut(self, count: int, what: str, width: int = 1) -> Shard:
        """An equal share of `count` things, each `width` wide."""
        if count % self.size:
            raise IndivisibleError(f"{count} {what} do not divide among {self.size} ranks")
        own = count // self.size * width
        return Shard(count * width, (range(self.rank * own, (self.rank + 1) * own),))

    def cut_or_repeat(self, count: int, what: str, width: int) -> Shard:
        """Where there are fewer things than ranks, neighbouring ranks hold the same one."""
        if self.size % count:
            return self.cut(count, what, width)
        return TPGroup(self.rank * count // self.size, count).cut(count, what, width)

    def padded_share(self, count: int) -> tuple[Shard, int]:
        """For a vocabulary: this rank's rows, and the number that every rank pads them to."""
        own = count if self.size == 1 else cdiv(count, self.size * _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return Shard(count, (range(min(self.rank * own, count), min((self.rank + 1) * own, count)),)), own

    def once(self, addend: Tensor | None) -> Tensor | None:
        """For a residual or a bias, which only one rank may add before the sum."""
        return None if self.rank else addend

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.communicator is not None:
            sum_over_ranks(x)
        return x

    def look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        """`table` is a padded share."""
        if self.size == 1:
            return self.all_reduce(F.embedding(tokens, table))
        own = tokens - self.rank * len(table)
        nearest = own.clamp(0, len(table) - 1)
        return self.all_reduce(F.embedding(nearest, table).masked_fill_((own != nearest)[:, None], 0))

    def join_columns(self, x: Tensor, width: int) -> Tensor:
        """Every rank's columns side by side, less the padding after the first `width`."""
        if self.communicator is not None:
            self.communicator.all_gather(parts := x.new_empty((self.size * len(x), x.shape[1])), x)
        elif self.size == 1:
            return x
        else:
            parts = x.repeat(self.size, 1)
        return parts.view(self.size, *x.shape).transpose(0, 1).flatten(1)[:, :width].contiguous()


SINGLE_RANK = TPGroup()
