"""Compares a back end with the torch one on a model's own head shape. That a kernel runs proves nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from aserve.attention.base import AttentionSpec, Backend, Batch, Layout, Limits
from aserve.attention.reference import TorchBackend
from aserve.kernels.launch import cdiv

_PADDED_DECODES = 8
_LONG_STEP_ROWS = 1 << 16  # Tokens times heads. A step padded to this takes the kernels of long prompts.
_SHARED_TOKENS = 128
TOLERANCE = {torch.bfloat16: 0.04, torch.float16: 0.01, torch.float32: 0.001}  # Several times the rounding error.


class SelfCheck:
    """Decodes and chunks of several lengths, all reading one context of random keys on shuffled pages."""

    def __init__(self, spec: AttentionSpec, limits: Limits, chunk_slots: int) -> None:
        """With serving's `chunk_slots`, the kernels are the very variants that serving compiles."""
        self.spec, self._chunk_slots = spec, chunk_slots
        edge = spec.window or 0
        far = max(edge, _SHARED_TOKENS, limits.page_size) + 37
        self._starts = [far, far + 19, 0, 16, edge, 0, max(edge - 9, 45)]
        self._counts = [1, 1, 1, 1, 1, 21, 18]
        self._decodes = 5
        pages = cdiv(far + 21, limits.page_size)
        self.limits = replace(limits, max_requests=_PADDED_DECODES, context_length=pages * limits.page_size)
        self._positions = [start + i for start, n in zip(self._starts, self._counts, strict=True) for i in range(n)]

        random = torch.Generator().manual_seed(0)
        self._pages = torch.randperm(pages, generator=random, device="cpu") + 1
        shape = spec.cache_shape(pages + 1, limits.page_size)
        self._cache = torch.randn(shape, generator=random, device="cpu").to(spec.cache_spec.dtype)
        self._queries = self._draw_queries(random).to(spec.dtype)
        self._sinks = 4 + torch.randn(spec.heads, generator=random, device="cpu") if spec.sinks else None
        on_cpu = replace(self.limits, device=torch.device("cpu"))
        reference = TorchBackend(replace(spec, dtype=torch.float32, fp8_kv_cache=False), on_cpu)
        attend = reference.bind(self._batch(len(self._starts), False, on_cpu.device))
        self._expected = attend(self._queries.float(), self._cache.float(), self._sinks)

    def fault(self, backend: Backend) -> str | None:
        """What is wrong with a back end that was made with `self.limits`, as a clause."""
        for out in self.outputs(backend):
            expected = self._expected[: len(out)]
            errors = (out.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
            for part, of_part in (("decodes", errors[: self._decodes]), ("prompts", errors[self._decodes :])):
                if not (of_part <= TOLERANCE[self.spec.dtype]).all():
                    return f"its {part} differ from the reference by {of_part.max():.0%}"
        return None

    def outputs(self, backend: Backend) -> Iterator[Tensor]:
        """For each kind of step that the back end serves."""
        device, everything = self.limits.device, len(self._starts)
        cache, batches = self._cache.to(device), [self._batch(everything, False, device)]
        if backend.captures_decode:
            batches.append(self._batch(self._decodes, True, device))
        if backend.captures_prefill:
            batches.append(self._batch(everything, True, device))
            if device.type == "cuda":
                batches.append(self._batch(everything, True, device, _LONG_STEP_ROWS // self.spec.heads))
        for batch in batches:
            backend.build_metadata(batch)
            queries = pad(self._queries.to(device), (0, 0, 0, 0, 0, len(batch.rows) - len(self._queries)))
            out = backend.bind(batch)(queries, cache, None if self._sinks is None else self._sinks.to(device))
            yield out[: sum(batch.layout.counts)]

    def _draw_queries(self, random: torch.Generator) -> Tensor:
        """Every other head seeks the keys on both sides of each edge, so that one key too many or too few shows."""
        spec, positions = self.spec, torch.tensor(self._positions, device="cpu")
        keys = self._cache.float()[self._pages, 0].transpose(1, 2).flatten(0, 1)
        edges = [positions, positions + 1]
        if spec.window:
            edges += [(edge - spec.window).clamp(min=0) for edge in edges]
        sought = torch.stack([keys[edge] for edge in edges]).sum(0)
        queries = 2 * torch.randn((len(positions), spec.heads, spec.head_dim), generator=random, device="cpu")
        queries[:, ::2] = sought.repeat_interleave(spec.heads // spec.kv_heads, 1)[:, ::2]
        return queries / (spec.scale * spec.head_dim**0.5)

    def _batch(self, requests: int, captured: bool, device: torch.device, padded_to: int = _PADDED_DECODES) -> Batch:
        def tensor(values: ArrayLike) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        decodes, counts, pages = self._decodes, self._counts[:requests], self._pages.tolist()
        tokens, rows = sum(counts), [1, 1, *range(3, requests + 1)]  # The second decode stands for a draft.
        padding = [0] * max(padded_to - tokens, 0)
        bounds = list(accumulate(counts))[decodes - 1 :]
        shared = max(_SHARED_TOKENS, self.limits.page_size)
        page_tables = np.array([[[0] * len(pages)] + [pages] * requests], np.int32)
        return Batch(
            tokens=tensor([0] * tokens + padding),
            positions=tensor(self._positions[:tokens] + padding),
            rows=tensor([*(row for row, count in zip(rows, counts, strict=True) for _ in range(count)), *padding]),
            page_tables=tensor(page_tables),
            chunk_bounds=tensor(bounds + [tokens] * (self._chunk_slots + 1 - len(bounds))),
            common_prefixes=tensor([[value] * 2 + [0] * (_PADDED_DECODES - 2) for value in (shared, 0, 2)]),
            max_decodes=_PADDED_DECODES if captured else decodes,
            max_chunks=requests - decodes,
            captured=captured,
            layout=Layout(decodes, rows, self._starts[:requests], counts, page_tables),
        )
