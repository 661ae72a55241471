"""The back end on FlashInfer's kernels. What they leave of a step goes to our Triton kernels."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.attention.base import Attend, AttentionSpec, Batch, Limits, Run
from aserve.attention.flashinfer.builds import missing_package
from aserve.attention.flashinfer.requests import PagedRequests, settled_runs
from aserve.attention.flashinfer.wrappers import MLA_DIMS, MLAWrapper, PagedWrapper, Wrapper
from aserve.attention.triton import TritonBackend

_HEAD_DIMS = (64, 128, 256)  # Other shapes fail, or give wrong numbers without an error.


def unsupported(spec: AttentionSpec) -> str | None:
    """Why FlashInfer cannot serve such layers on any GPU, as a clause."""
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"it has no {str(spec.dtype).removeprefix('torch.')} kernels"
    if spec.top_k:
        return "only our own kernels run sparse attention"
    if spec.fp8_kv_cache:
        return "only our own kernels read an 8-bit cache"
    if spec.latent:
        rank, rotary = spec.v_head_dim, spec.head_dim - spec.v_head_dim
        if (rank, rotary) != MLA_DIMS or spec.window or spec.softcap:
            return f"its latent kernel is right for 512+64 only, not for {rank}+{rotary}"
    elif spec.head_dim not in _HEAD_DIMS or spec.v_head_dim != spec.head_dim:
        return f"it has no kernel for head_dim {spec.head_dim}"
    return None


class FlashInferBackend(TritonBackend):
    """Decodes and prompt chunks. `decodes` and `chunks` name the generation of kernels for each, or None for Triton."""

    name: ClassVar[str] = "flashinfer"
    captures_prefill = False

    def __init__(
        self, spec: AttentionSpec, limits: Limits, cache_group: int = 0, *, decodes: str | None, chunks: str | None
    ) -> None:
        super().__init__(spec, limits, cache_group)
        wrapper = MLAWrapper if spec.latent else PagedWrapper
        self._decodes = wrapper(spec, limits, decodes, decoding=True) if decodes else None
        self._chunks = wrapper(spec, limits, chunks, decoding=False) if chunks else None

    @classmethod
    def refusal(cls, spec: AttentionSpec, limits: Limits) -> str | None:
        return "it needs a GPU" if limits.device.type != "cuda" else unsupported(spec) or missing_package()

    def build_metadata(self, batch: Batch) -> None:
        layout, page_table = batch.layout, batch.layout.page_tables[self.cache_group]
        used = batch.memo[self] = list[tuple[Wrapper, slice]]()
        if batch.captured and batch.max_chunks:
            return
        if self._decodes and (size := batch.max_decodes):
            runs = settled_runs(layout.decodes(), self.limits.drafts) if self.limits.drafts else layout.decodes()
            padding = [Run(offset=0, row=0, start=0, size=1)] * (size - layout.num_decode_tokens)
            self._decodes.plan(self._paged_requests(runs + padding, page_table), size if batch.captured else None)
            used.append((self._decodes, slice(size)))
        is_causal = not (layout.has_images and self.spec.bidirectional_images)
        if self._chunks and batch.max_chunks and is_causal:
            self._chunks.plan(self._paged_requests(layout.chunks(), page_table), None)
            used.append((self._chunks, slice(layout.num_decode_tokens, sum(layout.counts))))

    def _paged_requests(self, runs: list[Run], page_table: NDArray[np.int32]) -> PagedRequests:
        return PagedRequests.of(runs, page_table, self.limits.page_size, self.spec.window)

    def bind(self, batch: Batch) -> Attend:
        used, page_table = batch.memo.get(self, ()), batch.page_tables[self.cache_group]
        for wrapper, _ in used:
            batch = replace(batch, max_decodes=0) if wrapper is self._decodes else replace(batch, max_chunks=0)
        attend_rest = super().bind(batch)

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            out = attend_rest(queries, cache, sinks)
            for wrapper, tokens in used:
                wrapper.run(out[tokens], queries[tokens], cache, sinks, page_table, batch)
            return out

        return attend


class SharedBackend(FlashInferBackend):
    """FlashInfer for one part of a step only. Triton takes the other, and the whole of a captured step with chunks."""

    name = "triton+flashinfer"
    captures_prefill = True
