"""Latent attention for long prompt chunks: keys and values are rebuilt for each head, which makes scores cheaper."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Attend, AttentionSpec, Batch, Limits, PlainLayout
from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.kernels.attention.prefill import prefill_attention
from aserve.kernels.launch import cdiv

_MIN_TOKENS = 32  # Fewer do not repay the extra launches.
_WORKSPACE_BYTES = 512 << 20
_MIN_KEYS, _MAX_KEYS = 10 << 10, 64 << 10  # Bounds on the workspace; the lower one holds a whole step of new tokens.
_MAX_PAIRS = 1 << 20  # Query-key pairs per head in one product on the CPU.


@dataclass
class _Chunk:
    token: int
    row: int
    start: int
    count: int

    @property
    def keys(self) -> int:
        return self.start + self.count


class MHAPrefill:
    """One eager step's chunks, whose contexts are laid end to end in a workspace. All layers share it."""

    def __init__(self, batch: Batch, spec: AttentionSpec, page_size: int, plain_width: int, v_head_dim: int) -> None:
        layout, decodes = batch.layout, batch.layout.decodes
        self._batch, self._spec, self._page_size = batch, spec, page_size
        self._plain_width, self._v_head_dim = plain_width, v_head_dim
        self._head_dim = plain_width + spec.head_dim - spec.v_head_dim
        fields = (accumulate(layout.counts, initial=0), layout.rows, layout.starts, layout.counts)
        self._chunks = list(map(_Chunk, *fields))[decodes:]
        self._first_pages = list(accumulate((cdiv(chunk.keys, page_size) for chunk in self._chunks), initial=0))
        self._widths = (spec.head_dim, spec.heads * self._head_dim, spec.heads * v_head_dim)
        keys = _WORKSPACE_BYTES // (sum(self._widths) * spec.dtype.itemsize) // 256 * 256
        self._capacity = min(max(keys, _MIN_KEYS), _MAX_KEYS)

    def pays(self) -> bool:
        """Whether the contexts fit the workspace and take fewer operations there than as latents."""
        spec, chunks = self._spec, self._chunks
        if sum(chunk.count for chunk in chunks) < _MIN_TOKENS:
            return False
        if self._first_pages[-1] * self._page_size > self._capacity:
            return False
        pairs = sum(chunk.count * (chunk.start + chunk.count / 2) for chunk in chunks)
        saved = pairs * (spec.head_dim + spec.v_head_dim - self._head_dim - self._v_head_dim)
        # Either way each new token is projected once. Only expansion projects the cached ones.
        spent = sum(chunk.start for chunk in chunks) * spec.v_head_dim * (self._plain_width + self._v_head_dim)
        return saved > spent

    def prepare(self) -> None:
        batch, pages = self._batch, self._first_pages[-1]
        self._rows = torch.zeros_like(batch.rows)
        owned = []
        for chunk, first in zip(self._chunks, self._first_pages, strict=False):
            self._rows[chunk.token : chunk.token + chunk.count].fill_(first)
            owned.append(batch.page_table[chunk.row, : cdiv(chunk.keys, self._page_size)])
        self._pages = torch.cat(owned)
        counting = torch.arange(2 * pages, dtype=batch.page_table.dtype, device=batch.rows.device)
        self._page_table = counting.unfold(0, pages, 1)  # Row i counts up from page i.
        self.attend_decodes = self._bind_decodes()

    def _bind_decodes(self) -> Attend:
        """The step's own back end would attend the chunks as well."""
        batch, layout, device = self._batch, self._batch.layout, self._batch.rows.device
        requests, pages = batch.page_table.shape
        limits = Limits(device, self._page_size, requests, pages * self._page_size)
        backend = (TritonBackend if batch.rows.is_cuda else TorchBackend)(self._spec, limits)
        count = layout.decodes
        decodes = PlainLayout(count, layout.rows[:count], layout.starts[:count], layout.counts[:count], layout.pages)
        return backend.bind(replace(batch, max_chunks=0, layout=decodes))

    def attend_chunks(self, queries: Tensor, cache: Tensor, w_uk: Tensor, w_uv: Tensor) -> Tensor:
        """[tokens, heads, value width], with the decodes' rows left unfilled."""
        keys, values = self._expand(cache, w_uk, w_uv)
        out = queries.new_empty((*queries.shape[:2], self._v_head_dim))
        (self._triton_attend if queries.is_cuda else self._reference_attend)(out, queries, keys, values)
        return out

    def _expand(self, cache: Tensor, w_uk: Tensor, w_uv: Tensor) -> tuple[Tensor, Tensor]:
        heads, rank, count = self._spec.heads, self._spec.v_head_dim, len(self._pages) * self._page_size
        # Always the same size, so that the memory which the warm-up measures is enough for any cached prefix.
        workspace = w_uk.new_empty(self._capacity * sum(self._widths))
        parts = workspace.split([self._capacity * width for width in self._widths])
        latents, keys, values = (part.view(self._capacity, -1)[:count] for part in parts)
        keys, values = keys.unflatten(1, (heads, -1)), values.unflatten(1, (heads, -1))
        latents.view(-1, *cache.shape[1:]).copy_(cache.index_select(0, self._pages))
        for_each_head = latents[:, :rank].expand(heads, -1, -1)
        torch.bmm(for_each_head, w_uk.mT, out=keys[..., : self._plain_width].transpose(0, 1))
        torch.bmm(for_each_head, w_uv.mT, out=values.transpose(0, 1))
        keys[..., self._plain_width :] = latents[:, None, rank:]
        return keys, values

    def _triton_attend(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        batch = self._batch
        keys, values = (part.unflatten(0, (-1, self._page_size)).transpose(1, 2) for part in (keys, values))
        prefill_attention(
            *(out, queries, keys, values, self._page_table, self._rows),
            *(batch.positions, batch.chunk_bounds, batch.max_chunks),
            scale=self._spec.scale,
            window=None,
            softcap=None,
            latent=False,
        )

    def _reference_attend(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        out, queries, keys, values = (part.transpose(0, 1) for part in (out, queries, keys, values))
        for chunk, first_page in zip(self._chunks, self._first_pages, strict=False):
            size, first_key = max(_MAX_PAIRS // chunk.keys, 1), first_page * self._page_size
            for begin in range(0, chunk.count, size):
                end = min(begin + size, chunk.count)
                own, seen = (
                    slice(chunk.token + begin, chunk.token + end),
                    slice(first_key, first_key + chunk.start + end),
                )
                visible = out.new_ones((end - begin, chunk.start + end), dtype=torch.bool).tril(chunk.start + begin)
                out[:, own] = F.scaled_dot_product_attention(
                    queries[:, own], keys[:, seen], values[:, seen], visible, scale=self._spec.scale
                )
