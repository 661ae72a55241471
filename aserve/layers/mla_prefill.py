"""MLA's other form, for long prompt chunks: each head's keys and values are rebuilt from the cached latents.

Attention then runs as plain multi-head attention, whose heads are much narrower than a latent.
"""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Attend, AttentionLayer, Batch, Limits
from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.kernels.attention.prefill import prefill_attention
from aserve.kernels.launch import cdiv

_MIN_TOKENS = 32  # Fewer do not repay the extra launches.
_WORKSPACE_BYTES = 512 << 20
_MIN_KEYS, _MAX_KEYS = 10 << 10, 64 << 10  # Bounds on the workspace; the lower one holds a whole step of new tokens.
_MAX_PAIRS = 1 << 20  # Query-key pairs per head in one product on the CPU.


class MHAPrefill:
    """One eager step's chunks, whose contexts are laid end to end in a workspace. All layers share it."""

    def __init__(self, batch: Batch, layer: AttentionLayer, qk_nope_head_dim: int, v_head_dim: int) -> None:
        self._batch = replace(batch, memo={})  # The batch's own memo will hold this object.
        self._spec = spec = layer.spec
        self._cache_group, self._page_size = layer.cache.group, layer.cache.storage.shape[3]
        self._qk_nope_head_dim, self._v_head_dim = qk_nope_head_dim, v_head_dim
        self._qk_head_dim = qk_nope_head_dim + spec.head_dim - spec.v_head_dim
        self._chunks = batch.layout.chunks()
        self._first_pages = list(accumulate((cdiv(chunk.end, self._page_size) for chunk in self._chunks), initial=0))
        # For each token, the workspace holds its latent, all heads' keys and all heads' values.
        self._part_sizes = (spec.head_dim, spec.heads * self._qk_head_dim, spec.heads * v_head_dim)
        keys = _WORKSPACE_BYTES // (sum(self._part_sizes) * spec.dtype.itemsize) // 256 * 256
        self._capacity = min(max(keys, _MIN_KEYS), _MAX_KEYS)

    def is_cheaper(self) -> bool:
        """Whether the contexts fit the workspace and take fewer operations there than as latents."""
        spec, chunks = self._spec, self._chunks
        if sum(chunk.size for chunk in chunks) < _MIN_TOKENS:
            return False
        if self._first_pages[-1] * self._page_size > self._capacity:
            return False
        pairs = sum(chunk.size * (chunk.start + chunk.size / 2) for chunk in chunks)
        saved = pairs * (spec.head_dim + spec.v_head_dim - self._qk_head_dim - self._v_head_dim)
        # Both forms project each new token once. Only this one also projects the cached tokens.
        spent = sum(chunk.start for chunk in chunks) * spec.v_head_dim * (self._qk_nope_head_dim + self._v_head_dim)
        return saved > spent

    def prepare(self) -> None:
        """Makes a page table for the workspace: row i counts up from page i, so a chunk's row is its first page."""
        batch, num_pages = self._batch, self._first_pages[-1]
        page_table = batch.page_tables[self._cache_group]
        self._rows = torch.zeros_like(batch.rows)
        for chunk, first_page in zip(self._chunks, self._first_pages, strict=False):
            self._rows[chunk.offset : chunk.offset + chunk.size].fill_(first_page)
        self._pages = torch.cat([page_table[chunk.row, : cdiv(chunk.end, self._page_size)] for chunk in self._chunks])
        counting = torch.arange(2 * num_pages, dtype=page_table.dtype, device=page_table.device)
        self._page_table = counting.unfold(0, num_pages, 1)
        self.attend_decodes = self._bind_decodes()

    def _bind_decodes(self) -> Attend:
        """The step's own back end would attend the chunks as well."""
        batch = self._batch
        _, requests, pages = batch.page_tables.shape
        limits = Limits(batch.rows.device, self._page_size, requests, pages * self._page_size)
        backend = (TritonBackend if batch.rows.is_cuda else TorchBackend)(self._spec, limits, self._cache_group)
        return backend.bind(replace(batch, max_chunks=0))

    def attend_chunks(self, queries: Tensor, cache: Tensor, w_uk: Tensor, w_uv: Tensor) -> Tensor:
        """[tokens, heads, v_head_dim], with the decodes' rows left unfilled."""
        keys, values = self._up_project(cache, w_uk, w_uv)
        out = queries.new_empty((*queries.shape[:2], self._v_head_dim))
        (self._triton_attend if queries.is_cuda else self._reference_attend)(out, queries, keys, values)
        return out

    def _up_project(self, cache: Tensor, w_uk: Tensor, w_uv: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of all contexts, each [tokens, heads, dim]."""
        heads, kv_lora_rank, tokens = self._spec.heads, self._spec.v_head_dim, len(self._pages) * self._page_size
        # Always the same size, so that the memory which the warm-up measures is enough for any cached prefix.
        workspace = w_uk.new_empty(self._capacity * sum(self._part_sizes))
        parts = workspace.split([self._capacity * size for size in self._part_sizes])
        latents, keys, values = (part.view(self._capacity, -1)[:tokens] for part in parts)
        keys, values = keys.unflatten(1, (heads, -1)), values.unflatten(1, (heads, -1))
        latents.view(-1, *cache.shape[1:]).copy_(cache.index_select(0, self._pages))
        kv_c = latents[:, :kv_lora_rank].expand(heads, -1, -1)
        torch.bmm(kv_c, w_uk.mT, out=keys[..., : self._qk_nope_head_dim].transpose(0, 1))
        torch.bmm(kv_c, w_uv.mT, out=values.transpose(0, 1))
        keys[..., self._qk_nope_head_dim :] = latents[:, None, kv_lora_rank:]
        return keys, values

    def _triton_attend(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        batch = self._batch
        keys, values = (part.unflatten(0, (-1, self._page_size)).transpose(1, 2) for part in (keys, values))
        prefill_attention(
            out,
            queries,
            keys,
            values,
            page_table=self._page_table,
            rows=self._rows,
            positions=batch.positions,
            chunk_bounds=batch.chunk_bounds,
            max_chunks=batch.max_chunks,
            scale=self._spec.scale,
            window=None,
            softcap=None,
            latent=False,
        )

    def _reference_attend(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        out, queries, keys, values = (part.transpose(0, 1) for part in (out, queries, keys, values))
        for chunk, first_page in zip(self._chunks, self._first_pages, strict=False):
            first_key = first_page * self._page_size
            for part in chunk.split(max(_MAX_PAIRS // chunk.end, 1)):
                own, seen = slice(part.offset, part.offset + part.size), slice(first_key, first_key + part.end)
                visible = out.new_ones((part.size, part.end), dtype=torch.bool).tril(part.start)
                out[:, own] = F.scaled_dot_product_attention(
                    queries[:, own], keys[:, seen], values[:, seen], visible, scale=self._spec.scale
                )
