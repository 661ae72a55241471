"""Drives FlashInfer's wrappers, which are planned on the host from exact lengths.

A decode is a chunk of one token to the paged prefill kernel, so one library serves both.
"""

import itertools
import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch, Limits
from aserve.attention.flashinfer.builds import Library, device_capability
from aserve.attention.flashinfer.requests import PagedRequests
from aserve.kernels.attention.mla_tail import attend_recent
from aserve.kernels.launch import cdiv

MLA_DIMS = (512, 64)  # kv_lora_rank and qk_rope_head_dim.
_INT_WORKSPACE_BYTES = 8 << 20


class Wrapper(ABC):
    """FlashInfer's wrappers for one part of a step: one for each graph size and one for eager steps.

    Only one is in use at a time, so they share their memory.
    """

    def __init__(self, spec: AttentionSpec, limits: Limits, generation: str, decoding: bool) -> None:
        self._spec, self._limits, self._generation, self._decoding = spec, limits, generation, decoding
        device = limits.device
        num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._float_workspace = torch.zeros(self._float_workspace_bytes(num_sms), dtype=torch.uint8, device=device)
        self._int_workspace = torch.zeros(_INT_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # FlashInfer writes a schedule into pinned memory, where the step before may not have fetched its own yet.
        self._pinned_workspaces = itertools.cycle(
            [
                (torch.empty(_INT_WORKSPACE_BYTES, dtype=torch.uint8, pin_memory=True), torch.cuda.Event())
                for _ in range(2)
            ]
        )
        requests = limits.max_requests if decoding else 0
        count, pages = requests * (1 + limits.drafts), requests * cdiv(limits.context_length, limits.page_size)
        sizes = (count + 1, count + 1, pages + count, count)
        self._graph_inputs = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        self._wrappers: dict[int | None, Any] = {}

        one_token = PagedRequests(*(torch.tensor(part, dtype=torch.int32) for part in ([0, 1], [0, 1], [0], [1], [1])))
        with Library.of(spec, generation).offered(device_capability(device)):
            self.plan(one_token, None)

    def plan(self, requests: PagedRequests, graph_size: int | None) -> None:
        if graph_size not in self._wrappers:
            self._wrappers[graph_size] = self._new_wrapper(graph_size)
        self._wrapper = self._wrappers[graph_size]
        # The wrappers have no argument for this memory. Releases that take turns by themselves ignore it.
        self._wrapper._pin_memory_int_workspace_buffer, fetched = next(self._pinned_workspaces)
        fetched.synchronize()  # The step before last used it.
        self._plan(requests)
        fetched.record()

    def _new_wrapper(self, graph_size: int | None) -> Any:
        inputs = []
        if graph_size is not None:
            qo_indptr, kv_indptr, pages, lengths = self._graph_inputs
            inputs = [qo_indptr[: graph_size + 1], kv_indptr[: graph_size + 1], pages, lengths[:graph_size]]
        wrapper = self._wrap(inputs)
        wrapper._int_workspace_buffer = self._int_workspace
        return wrapper

    @abstractmethod
    def _float_workspace_bytes(self, num_sms: int) -> int:
        """What FlashInfer's planner asks for, to hold the results of requests that it splits."""

    @abstractmethod
    def _wrap(self, graph_inputs: list[Tensor]) -> Any: ...

    @abstractmethod
    def _plan(self, requests: PagedRequests) -> None: ...

    @abstractmethod
    def run(
        self, out: Tensor, queries: Tensor, cache: Tensor, sinks: Tensor | None, page_table: Tensor, batch: Batch
    ) -> None: ...


class PagedWrapper(Wrapper):
    def _float_workspace_bytes(self, num_sms: int) -> int:
        spec, requests = self._spec, self._limits.max_requests
        gqa_size, tiles, tile_rows = spec.heads // spec.kv_heads, 2 * num_sms // spec.kv_heads, 128
        if self._generation == "fa3":  # The workspace holds split-KV partial outputs, and fa3 never splits.
            tiles = 0
        elif self._decoding:
            tile_rows = 16 if gqa_size <= 16 else 64 if gqa_size <= 64 else 128
            tiles = max(tiles, requests + cdiv(requests * gqa_size, 16))
        return 4 * spec.heads * tiles * tile_rows * (spec.v_head_dim + 1) + (1 << 20)

    def _wrap(self, graph_inputs: list[Tensor]) -> Any:
        from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

        return BatchPrefillWithPagedKVCacheWrapper(
            self._float_workspace, "HND", bool(graph_inputs), *graph_inputs, backend=self._generation
        )

    def _plan(self, requests: PagedRequests) -> None:
        spec = self._spec
        pages = requests.kv_indices.to(self._limits.device, non_blocking=True)  # The wrapper's own copy would block.
        self._wrapper.plan(
            qo_indptr=requests.qo_indptr,
            paged_kv_indptr=requests.kv_indptr,
            paged_kv_indices=pages,
            paged_kv_last_page_len=requests.last_page_lens,
            num_qo_heads=spec.heads,
            num_kv_heads=spec.kv_heads,
            head_dim_qk=spec.head_dim,
            page_size=self._limits.page_size,
            causal=not self._decoding,
            sm_scale=spec.scale,
            window_left=-1 if spec.window is None else spec.window - 1,
            logits_soft_cap=spec.softcap,
            q_data_type=spec.dtype,
            seq_lens=requests.kv_lens,
            max_token_per_sequence=1 if self._decoding else None,
        )

    def run(
        self, out: Tensor, queries: Tensor, cache: Tensor, sinks: Tensor | None, page_table: Tensor, batch: Batch
    ) -> None:
        # With PDL it could start before `rope_and_cache` has written the cache.
        result = self._wrapper.run(queries, cache, out=out, return_lse=sinks is not None, enable_pdl=False)
        if sinks is not None:  # The log-sum-exp comes in base 2.
            out.mul_(torch.sigmoid(result[1] * math.log(2) - sinks)[..., None])


class MLAWrapper(Wrapper):
    """With drafts, only the device knows the lengths. FlashInfer then takes the settled keys, and Triton the rest."""

    def __init__(self, spec: AttentionSpec, limits: Limits, generation: str, decoding: bool) -> None:
        # For each decode token, the keys that FlashInfer takes.
        self._seen = torch.zeros(limits.max_requests * (1 + limits.drafts), dtype=torch.int32, device=limits.device)
        super().__init__(spec, limits, generation, decoding)

    def _float_workspace_bytes(self, num_sms: int) -> int:
        return 2 * num_sms * 64 * (2 * self._spec.v_head_dim + 4) + (1 << 20)

    def _wrap(self, graph_inputs: list[Tensor]) -> Any:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        return BatchMLAPagedAttentionWrapper(
            self._float_workspace, bool(graph_inputs), *graph_inputs, backend=self._generation
        )

    def _plan(self, requests: PagedRequests) -> None:
        spec = self._spec
        if self._limits.drafts:
            seen = requests.kv_lens_by_token()
            self._seen[: len(seen)].copy_(seen, non_blocking=True)
        self._wrapper.plan(
            qo_indptr=requests.qo_indptr,
            kv_indptr=requests.kv_indptr,
            kv_indices=requests.kv_indices,
            kv_len_arr=requests.kv_lens,
            num_heads=spec.heads,
            head_dim_ckv=spec.v_head_dim,
            head_dim_kpe=spec.head_dim - spec.v_head_dim,
            page_size=self._limits.page_size,
            causal=False,
            sm_scale=spec.scale,
            q_data_type=spec.dtype,
            kv_data_type=spec.dtype,
        )

    def run(
        self, out: Tensor, queries: Tensor, cache: Tensor, sinks: Tensor | None, page_table: Tensor, batch: Batch
    ) -> None:
        q_nope, q_pe = queries.split(MLA_DIMS, dim=-1)
        ckv_cache, kpe_cache = cache[:, 0, 0].split(MLA_DIMS, dim=-1)
        run = partial(self._wrapper.run, q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv_cache, kpe_cache=kpe_cache, out=out)
        if not self._limits.drafts:
            run()
            return
        attend_recent(
            out,
            lse=run(return_lse=True)[1],
            seen=self._seen,
            queries=queries,
            keys=self._spec.split(cache)[0],
            page_table=page_table,
            rows=batch.rows,
            positions=batch.positions,
            scale=self._spec.scale,
        )
