"""The back ends of sparse attention and its indexer, whose layers call their kernels themselves."""

from typing import NoReturn

from torch import Tensor

from aserve.attention.base import Attend, Backend, Batch


def _unreachable(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> NoReturn:
    raise RuntimeError("A sparse layer does not attend through its batch.")


class SparseTorchBackend(Backend):
    name = "torch"

    def bind(self, batch: Batch) -> Attend:
        return _unreachable


class SparseTritonBackend(SparseTorchBackend):
    name = "triton"
    captures_decode = True
    captures_prefill = True
