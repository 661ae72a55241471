"""The back end on FlashInfer's kernels. What they leave of a step goes to our Triton kernels."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from aserve.attention.base import Attend, AttentionSpec, Batch, Limits
from aserve.attention.flashinfer.builds import missing_package
from aserve.attention.flashinfer.wrappers import LATENT_WIDTHS, Kernel, LatentKernel, PagedKernel, Requests
from aserve.attention.triton import TritonBackend

_HEAD_WIDTHS = (64, 128, 256)  # Other shapes fail, or give wrong numbers without an error.


def unsupported(spec: AttentionSpec) -> str | None:
    """Why FlashInfer cannot serve such layers on any GPU, as a clause."""
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"it has no {str(spec.dtype).removeprefix('torch.')} kernels"
    if spec.fp8_kv_cache:
        return "only our own kernels read an 8-bit cache"
    if spec.latent:
        rank, rotary = spec.v_head_dim, spec.head_dim - spec.v_head_dim
        if (rank, rotary) != LATENT_WIDTHS or spec.window or spec.softcap:
            return f"its latent kernel is right for 512+64 only, not for {rank}+{rotary}"
    elif spec.head_dim not in _HEAD_WIDTHS or spec.v_head_dim != spec.head_dim:
        return f"it has no kernel for head_dim {spec.head_dim}"
    return None


class FlashInferBackend(TritonBackend):
    """Decodes and prompt chunks. `decodes` and `chunks` name the generation of kernels for each, or None for Triton."""

    name: ClassVar[str] = "flashinfer"
    captures_prefill = False

    def __init__(self, spec: AttentionSpec, limits: Limits, decodes: str | None, chunks: str | None) -> None:
        super().__init__(spec, limits)
        kernel = LatentKernel if spec.latent else PagedKernel
        self._decodes = kernel(spec, limits, decodes, decoding=True) if decodes else None
        self._chunks = kernel(spec, limits, chunks, decoding=False) if chunks else None

    @classmethod
    def refusal(cls, spec: AttentionSpec, limits: Limits) -> str | None:
        return "it needs a GPU" if limits.device.type != "cuda" else unsupported(spec) or missing_package()

    def plan(self, batch: Batch) -> None:
        layout, page_size = batch.layout, self.limits.page_size
        planned = batch.memo[self] = list[tuple[Kernel, slice]]()
        if batch.captured and batch.max_chunks:
            return
        if self._decodes and (size := batch.max_decodes):
            if self.limits.drafts:
                requests = Requests.settled(layout, self.limits, size - layout.decodes)
            else:
                requests = Requests.gather(layout, range(layout.decodes), page_size, size - layout.decodes)
            self._decodes.plan(requests, size if batch.captured else None)
            planned.append((self._decodes, slice(size)))
        if self._chunks and batch.max_chunks:
            self._chunks.plan(Requests.gather(layout, range(layout.decodes, len(layout.rows)), page_size), None)
            planned.append((self._chunks, slice(layout.decodes, sum(layout.counts))))

    def bind(self, batch: Batch) -> Attend:
        planned = batch.memo.get(self, ())
        for kernel, _ in planned:
            batch = replace(batch, max_decodes=0) if kernel is self._decodes else replace(batch, max_chunks=0)
        attend_rest = super().bind(batch)

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            out = attend_rest(queries, cache)
            for kernel, tokens in planned:
                kernel.run(out[tokens], queries[tokens], cache, batch)
            return out

        return attend


class SharedBackend(FlashInferBackend):
    """FlashInfer for one part of a step only. Triton takes the other, and the whole of a captured step with chunks."""

    name = "triton+flashinfer"
    captures_prefill = True
