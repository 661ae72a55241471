"""Drives FlashInfer's wrappers, which are planned on the host from exact lengths.

A decode is a chunk of one token to the paged prefill kernel, so one library serves both.
"""

import itertools
from abc import ABC, abstractmethod
from array import array
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch, Layout, Limits
from aserve.attention.flashinfer.builds import Library, device_capability
from aserve.kernels.attention.mla_tail import attend_recent
from aserve.kernels.launch import cdiv

LATENT_WIDTHS = (512, 64)
_SCHEDULE_BYTES = 8 << 20


class Requests(NamedTuple):
    """In pinned memory, which torch does not reuse until its copies have run."""

    token_bounds: Tensor
    page_bounds: Tensor
    pages: Tensor
    lengths: Tensor
    last_page_lengths: Tensor

    @classmethod
    def gather(cls, layout: Layout, indices: range, page_size: int, padding: int = 0) -> "Requests":
        entries = [(layout.counts[i], layout.starts[i] + layout.counts[i], layout.pages[i]) for i in indices]
        return cls._pack(entries, page_size, padding)

    @classmethod
    def settled(cls, layout: Layout, limits: Limits, padding: int) -> "Requests":
        """Decodes over the keys that they see however many drafts turn out to be accepted.

        A request's first decode takes all its queries. The others stay, empty, since a graph's count is fixed.
        """
        entries: list[tuple[int, int, list[int]]] = []
        for _, (first, *drafts) in itertools.groupby(range(layout.decodes), layout.rows.__getitem__):
            length = max(layout.starts[first] - limits.drafts, 1)
            entries += [(1 + len(drafts), length, layout.pages[first]), *[(0, length, [])] * len(drafts)]
        return cls._pack(entries, limits.page_size, padding)

    @classmethod
    def _pack(cls, entries: list[tuple[int, int, list[int]]], page_size: int, padding: int) -> "Requests":
        """From each one's queries, keys and pages. Padding is requests of one token on the scratch page."""
        counts, lengths, tables = zip(*entries, *[(1, 1, [0])] * padding, strict=True)
        pages, page_bounds = array("i"), [0]
        for length, table in zip(lengths, tables, strict=True):
            pages.fromlist(table[: cdiv(length, page_size)])
            page_bounds.append(len(pages))
        last = [(length - 1) % page_size + 1 for length in lengths]
        parts = (itertools.accumulate(counts, initial=0), page_bounds, pages, lengths, last)
        return cls(*(torch.frombuffer(array("i", part), dtype=torch.int32).pin_memory() for part in parts))


class Kernel(ABC):
    """FlashInfer's wrappers for one part of a step: one for each graph size and one for eager steps.

    Only one is in use at a time, so they share their memory.
    """

    def __init__(self, spec: AttentionSpec, limits: Limits, generation: str, decoding: bool) -> None:
        self._spec, self._limits, self._generation, self._decoding = spec, limits, generation, decoding
        device = limits.device
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._partials = torch.zeros(self._partial_bytes(processors), dtype=torch.uint8, device=device)
        self._schedule = torch.zeros(_SCHEDULE_BYTES, dtype=torch.uint8, device=device)
        # FlashInfer writes a schedule into pinned memory, where the step before may not have fetched its own yet.
        self._outboxes = itertools.cycle(
            [(torch.empty(_SCHEDULE_BYTES, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()) for _ in range(2)]
        )
        requests = limits.max_requests if decoding else 0
        count, pages = requests * (1 + limits.drafts), requests * cdiv(limits.context_length, limits.page_size)
        sizes = (count + 1, count + 1, pages + count, count)
        self._graph_inputs = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        self._wrappers: dict[int | None, Any] = {}

        one_token = Requests(*(torch.tensor(part, dtype=torch.int32) for part in ([0, 1], [0, 1], [0], [1], [1])))
        with Library.of(spec, generation).offered(device_capability(device)):
            self.plan(one_token, None)

    def plan(self, requests: Requests, graph_size: int | None) -> None:
        if graph_size not in self._wrappers:
            self._wrappers[graph_size] = self._new_wrapper(graph_size)
        self._wrapper = self._wrappers[graph_size]
        # The wrappers have no argument for this memory. Releases that take turns by themselves ignore it.
        self._wrapper._pin_memory_int_workspace_buffer, fetched = next(self._outboxes)
        fetched.synchronize()  # That was two steps ago.
        self._plan(requests)
        fetched.record()

    def _new_wrapper(self, graph_size: int | None) -> Any:
        inputs = []
        if graph_size is not None:
            token_bounds, page_bounds, pages, lengths = self._graph_inputs
            inputs = [token_bounds[: graph_size + 1], page_bounds[: graph_size + 1], pages, lengths[:graph_size]]
        wrapper = self._wrap(inputs)
        wrapper._int_workspace_buffer = self._schedule
        return wrapper

    @abstractmethod
    def _partial_bytes(self, processors: int) -> int:
        """What FlashInfer's planner asks for, to hold the results of requests that it splits."""

    @abstractmethod
    def _wrap(self, graph_inputs: list[Tensor]) -> Any: ...

    @abstractmethod
    def _plan(self, requests: Requests) -> None: ...

    @abstractmethod
    def run(self, out: Tensor, queries: Tensor, cache: Tensor, batch: Batch) -> None: ...


class PagedKernel(Kernel):
    def _partial_bytes(self, processors: int) -> int:
        spec, requests = self._spec, self._limits.max_requests
        group, tiles, tile_rows = spec.heads // spec.kv_heads, 2 * processors // spec.kv_heads, 128
        if self._generation == "fa3":  # It never splits.
            tiles = 0
        elif self._decoding:
            tile_rows = 16 if group <= 16 else 64 if group <= 64 else 128
            tiles = max(tiles, requests + cdiv(requests * group, 16))
        return 4 * spec.heads * tiles * tile_rows * (spec.v_head_dim + 1) + (1 << 20)

    def _wrap(self, graph_inputs: list[Tensor]) -> Any:
        from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

        return BatchPrefillWithPagedKVCacheWrapper(
            self._partials, "HND", bool(graph_inputs), *graph_inputs, backend=self._generation
        )

    def _plan(self, requests: Requests) -> None:
        spec = self._spec
        pages = requests.pages.to(self._limits.device, non_blocking=True)  # The wrapper's own copy would block.
        self._wrapper.plan(
            *(requests.token_bounds, requests.page_bounds, pages, requests.last_page_lengths),
            *(spec.heads, spec.kv_heads, spec.head_dim, self._limits.page_size),
            causal=not self._decoding,
            sm_scale=spec.scale,
            window_left=-1 if spec.window is None else spec.window - 1,
            logits_soft_cap=spec.softcap,
            q_data_type=spec.dtype,
            seq_lens=requests.lengths,
            max_token_per_sequence=1 if self._decoding else None,
        )

    def run(self, out: Tensor, queries: Tensor, cache: Tensor, batch: Batch) -> None:
        # Our kernels release the next one before they have written the cache.
        self._wrapper.run(queries, cache, out=out, enable_pdl=False)


class LatentKernel(Kernel):
    """With drafts, only the device knows the lengths. FlashInfer then takes the settled keys, and Triton the rest."""

    def _partial_bytes(self, processors: int) -> int:
        return 2 * processors * 64 * (2 * self._spec.v_head_dim + 4) + (1 << 20)

    def _wrap(self, graph_inputs: list[Tensor]) -> Any:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        return BatchMLAPagedAttentionWrapper(
            self._partials, bool(graph_inputs), *graph_inputs, backend=self._generation
        )

    def _plan(self, requests: Requests) -> None:
        spec = self._spec
        if self._limits.drafts:
            self._graph_inputs[-1][: len(requests.lengths)].copy_(requests.lengths, non_blocking=True)
        self._wrapper.plan(
            qo_indptr=requests.token_bounds,
            kv_indptr=requests.page_bounds,
            kv_indices=requests.pages,
            kv_len_arr=requests.lengths,
            num_heads=spec.heads,
            head_dim_ckv=spec.v_head_dim,
            head_dim_kpe=spec.head_dim - spec.v_head_dim,
            page_size=self._limits.page_size,
            causal=False,
            sm_scale=spec.scale,
            q_data_type=spec.dtype,
            kv_data_type=spec.dtype,
        )

    def run(self, out: Tensor, queries: Tensor, cache: Tensor, batch: Batch) -> None:
        q_nope, q_pe = queries.split(LATENT_WIDTHS, dim=-1)
        ckv_cache, kpe_cache = cache[:, 0, 0].split(LATENT_WIDTHS, dim=-1)
        run = partial(self._wrapper.run, q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv_cache, kpe_cache=kpe_cache, out=out)
        if not self._limits.drafts:
            run()
            return
        log_sums, step = run(return_lse=True)[1], (batch.page_table, batch.rows, batch.positions)
        attend_recent(out, log_sums, self._graph_inputs[-1], queries, self._spec.split(cache), step, self._spec.scale)
