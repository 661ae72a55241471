"""Attention in plain torch: the CPU path, and what the other back ends are compared with."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Attend, Backend, Batch, Run

_MAX_PAIRS = 1 << 21  # Query-key pairs per head in one product, which bounds the memory for scores.
_MAX_KEYS = 1 << 14  # Keys gathered at once for several decodes.


class _Bucket(NamedTuple):
    """Runs of equal size that attend in one call, padded to the same number of keys."""

    tokens: Tensor  # [runs, size]
    slots: Tensor  # [keys and values, runs, kv_heads, keys]: indices of the cache's vectors of head_dim.
    mask: Tensor | None  # [runs, 1, query rows, keys]: what to add to the scores.


class TorchBackend(Backend):
    name = "torch"

    def bind(self, batch: Batch) -> Attend:
        spec, page_table = self.spec, batch.page_tables[self.cache_group]
        buckets = [self._bucket(page_table, runs, batch.span_ends(spec)) for runs in _similar_runs(batch)]

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            out = queries.new_zeros((queries.shape[0], spec.heads, spec.v_head_dim))
            for tokens, slots, mask in buckets:
                kv = _gather(cache, slots).to(queries.dtype)
                # The query heads of one KV head become extra query rows, so keys are never repeated.
                rows = queries[tokens].unflatten(2, (spec.kv_heads, -1)).transpose(1, 2).flatten(2, 3)
                result = self._attend(rows, kv[0], kv[-1, ..., : spec.v_head_dim], mask, sinks)
                out[tokens] = result.unflatten(2, (tokens.shape[1], -1)).transpose(1, 2).flatten(2, 3)
            return out

        return attend

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        spec = self.spec
        if spec.softcap is None and sinks is None:
            return F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale)
        scores = queries.float() @ keys.float().mT * spec.scale
        if spec.softcap is not None:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        if mask is not None:
            scores = scores + mask
        weights = scores.softmax(-1)
        if sinks is not None:
            sinks_by_row = sinks.view(spec.kv_heads, -1).repeat(1, queries.shape[2] * spec.kv_heads // spec.heads)
            weights *= torch.sigmoid(scores.logsumexp(-1) - sinks_by_row)[..., None]
        return weights.to(values.dtype) @ values

    def _bucket(self, page_table: Tensor, runs: list[Run], span_ends: Tensor | None) -> _Bucket:
        spec, page_size, device = self.spec, self.limits.page_size, page_table.device
        size = runs[0].size
        window = spec.window or self.limits.context_length
        offsets, rows, starts, _ = torch.tensor(runs, device=device)[:, :, None].unbind(1)
        within = torch.arange(size, device=device)
        last_keys = starts + within  # [runs, size]: the last that each query sees.
        reach = size  # From a run's start to the end of its keys.
        if span_ends is not None:
            last_keys = torch.maximum(last_keys, span_ends[offsets + within] - 1)
            reach = int((last_keys - starts).max()) + 1
        num_keys = max(min(run.start, window - 1) for run in runs) + reach

        key = (starts - window + 1).clamp(min=0) + torch.arange(num_keys, device=device)
        written = torch.minimum(key, last_keys[:, -1:])  # Padding repeats a real key: free slots may hold NaN.
        page = page_table[rows, written // page_size].long()
        parts = 1 if spec.latent else 2
        head = torch.arange(parts * spec.kv_heads, device=device).view(parts, 1, spec.kv_heads, 1)
        slots = (page[:, None] * parts * spec.kv_heads + head) * page_size + written[:, None] % page_size

        if len(runs) == 1 and size == 1:
            return _Bucket(offsets + within, slots, None)
        distance = (starts + within)[:, :, None] - key[:, None, :]
        is_hidden = (key[:, None, :] > last_keys[:, :, None]) | (distance >= window)
        mask = torch.where(is_hidden, -torch.inf, 0.0).to(spec.dtype)
        return _Bucket(offsets + within, slots, mask.repeat_interleave(spec.heads // spec.kv_heads, 1)[:, None])


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    by_page = cache.flatten(1, 3)
    if cache.is_contiguous():  # On the CPU this is much faster than indexing.
        return F.embedding(slots, by_page.flatten(0, 1))
    return by_page[slots // by_page.shape[1], slots % by_page.shape[1]]


def _similar_runs(batch: Batch) -> Iterator[list[Run]]:
    """Decode tokens of similar position together, and each prompt chunk alone, in slices."""
    count = batch.layout.num_decode_tokens
    rows, positions = batch.rows[:count].tolist(), batch.positions[:count].tolist()
    decodes = [Run(token, rows[token], positions[token], 1) for token in range(count)]
    together: list[Run] = []
    for run in sorted(decodes, key=lambda run: -run.start):
        longest = together[0].start if together else 0
        if longest > 2 * run.start + 128 or longest * len(together) > _MAX_KEYS:
            yield together
            together = []
        together.append(run)
    if together:
        yield together

    for chunk in batch.layout.chunks() if batch.max_chunks else ():
        for part in chunk.split(max(_MAX_PAIRS // chunk.end, 1)):
            yield [part]
