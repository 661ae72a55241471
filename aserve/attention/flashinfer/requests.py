"""A step's requests as FlashInfer's `plan` takes them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.attention.base import Run


class PagedRequests(NamedTuple):
    """In pinned memory, which torch does not reuse until its copies have run."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_lens: Tensor
    last_page_lens: Tensor

    @classmethod
    def of(cls, runs: list[Run], page_table: NDArray[np.int32], page_size: int, window: int | None) -> "PagedRequests":
        """Pages before a window are left out: they were given back, and FlashInfer would load what it then masks."""
        _, rows, starts, sizes = np.array(runs).T
        first_pages = np.maximum(starts - window + 1, 0) // page_size if window else np.zeros_like(starts)
        kv_lens = (starts + sizes - first_pages * page_size) * (sizes > 0)
        num_pages = -(-kv_lens // page_size)  # From 0.7 on, FlashInfer refuses any other count.
        kv_indptr = np.r_[0, num_pages.cumsum()]
        columns = np.arange(kv_indptr[-1]) + (first_pages - kv_indptr[:-1]).repeat(num_pages)
        kv_indices = page_table[rows.repeat(num_pages), columns]
        parts = (np.r_[0, sizes.cumsum()], kv_indptr, kv_indices, kv_lens, (kv_lens - 1) % page_size + 1)
        return cls(*(torch.from_numpy(part.astype(np.int32)).pin_memory() for part in parts))

    def kv_lens_by_token(self) -> Tensor:
        return torch.from_numpy(self.kv_lens.numpy().repeat(np.diff(self.qo_indptr.numpy()))).pin_memory()


def settled_runs(decodes: list[Run], max_drafts: int) -> list[Run]:
    """Each decode, moved back to end at the keys that it sees however many drafts the step before accepts.

    An empty run follows for each of its drafts, since a graph has a fixed number of requests.
    """
    runs = []
    for decode in decodes:
        kv_len = max(decode.start - max_drafts, 1)
        runs.append(decode._replace(start=kv_len - decode.size))
        runs += [decode._replace(size=0)] * (decode.size - 1)
    return runs
