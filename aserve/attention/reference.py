"""Attention in plain torch: the CPU path, and what the other back ends are compared with."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Attend, Backend, Batch

_MAX_PAIRS = 1 << 21  # Query-key pairs per head in one product, which bounds the memory for scores.
_MAX_KEYS = 1 << 14  # Keys gathered at once for several decodes.


class _Run(NamedTuple):
    """Consecutive tokens of one request."""

    token: int
    row: int
    start: int
    size: int


class _Piece(NamedTuple):
    """Runs of equal size, padded to the same number of keys."""

    tokens: Tensor  # [runs, size]
    sources: Tensor  # [keys and values, runs, KV heads, keys]: indices of the cache's vectors.
    hidden: Tensor | None  # [runs, 1, query rows, keys]: what to add to the scores.


class TorchBackend(Backend):
    name = "torch"

    def bind(self, batch: Batch) -> Attend:
        spec = self.spec
        pieces = [self._piece(batch.page_table, runs) for runs in _similar_runs(batch)]

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            out = queries.new_zeros((queries.shape[0], spec.heads, spec.v_head_dim))
            for piece in pieces:
                stored = F.embedding(piece.sources, cache.view(-1, spec.head_dim)).to(queries.dtype)
                # The query heads of one KV head become extra query rows, so keys are never repeated.
                rows = queries[piece.tokens].unflatten(2, (spec.kv_heads, -1)).transpose(1, 2).flatten(2, 3)
                mixed = self._mix(rows, stored[0], stored[-1, ..., : spec.v_head_dim], piece.hidden)
                out[piece.tokens] = mixed.unflatten(2, (piece.tokens.shape[1], -1)).transpose(1, 2).flatten(2, 3)
            return out

        return attend

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None) -> Tensor:
        spec = self.spec
        if spec.softcap is None:
            return F.scaled_dot_product_attention(queries, keys, values, hidden, scale=spec.scale)
        scores = torch.tanh(queries.float() @ keys.float().mT * (spec.scale / spec.softcap)) * spec.softcap
        return (scores if hidden is None else scores + hidden).softmax(-1).to(values.dtype) @ values

    def _piece(self, page_table: Tensor, runs: list[_Run]) -> _Piece:
        spec, page_size, device = self.spec, self.limits.page_size, page_table.device
        count = runs[0].size
        window = spec.window or self.limits.context_length
        length = max(min(run.start, window - 1) for run in runs) + count
        tokens, rows, starts, _ = torch.tensor(runs, device=device)[:, :, None].unbind(1)
        offsets = torch.arange(count, device=device)

        key = (starts - window + 1).clamp(min=0) + torch.arange(length, device=device)
        written = torch.minimum(key, starts + count - 1)  # Padding repeats a real key: free slots may hold NaN.
        page = page_table[rows, written // page_size].long()
        parts = 1 if spec.latent else 2
        head = torch.arange(parts * spec.kv_heads, device=device).view(parts, 1, spec.kv_heads, 1)
        sources = (page[:, None] * parts * spec.kv_heads + head) * page_size + written[:, None] % page_size

        if len(runs) == 1 and count == 1:
            return _Piece(tokens + offsets, sources, None)
        distance = (starts + offsets)[:, :, None] - key[:, None, :]
        hidden = torch.where((distance < 0) | (distance >= window), -torch.inf, 0.0).to(spec.dtype)
        return _Piece(tokens + offsets, sources, hidden.repeat_interleave(spec.heads // spec.kv_heads, 1)[:, None])


def _similar_runs(batch: Batch) -> Iterator[list[_Run]]:
    """Decodes of similar length together, and each prompt chunk alone, in slices."""
    layout = batch.layout
    rows, positions = (part[: layout.decodes].tolist() for part in (batch.rows, batch.positions))
    decodes = [_Run(token, rows[token], positions[token], 1) for token in range(layout.decodes)]
    together: list[_Run] = []
    for run in sorted(decodes, key=lambda run: -run.start):
        longest = together[0].start if together else 0
        if longest > 2 * run.start + 128 or longest * len(together) > _MAX_KEYS:
            yield together
            together = []
        together.append(run)
    if together:
        yield together

    token = layout.decodes
    for index in range(layout.decodes, len(layout.rows)):
        start, count = layout.starts[index], layout.counts[index]
        size = max(_MAX_PAIRS // (start + count), 1)
        for offset in range(0, count, size):
            yield [_Run(token + offset, layout.rows[index], start + offset, min(size, count - offset))]
        token += count
