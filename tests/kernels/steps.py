"""Builds a step of attention over a cache whose unused slots all hold NaN."""

import itertools
import random

import torch

from aserve.attention.base import Batch, Layout, Limits
from aserve.scheduling.step import MAX_CHUNKS
from tests.kernels.checks import poisoned, randn
from tests.tiny import DEVICE


def make_step(spec, decodes=(), chunks=(), common_prefixes=(), padding=0, page_size=16):
    """`decodes` are positions, `chunks` are (start, count), and `common_prefixes` is as in a Step."""
    starts = [*decodes, *(start for start, _ in chunks)]
    counts = [1] * len(decodes) + [count for _, count in chunks]
    lengths = [start + count for start, count in zip(starts, counts, strict=True)]
    sizes = [-(-length // page_size) for length in lengths]
    numbers = iter(random.Random(0).sample(range(1, sum(sizes) + 1), sum(sizes)))
    pages = [list(itertools.islice(numbers, size)) for size in sizes]
    shared = torch.zeros((3, -(-(len(decodes) + padding) // 4) * 4), dtype=torch.int32)
    for first, end, tokens in common_prefixes:
        shared[:, first:end] = torch.tensor([[tokens], [first], [end]])
        for member in range(first, end):
            pages[member][: tokens // page_size] = pages[first][: tokens // page_size]

    cache = randn(*spec.cache_shape(sum(sizes) + 1, page_size), dtype=spec.dtype)
    cache[0] = torch.nan
    table = torch.zeros((len(pages) + 1, max(sizes)), dtype=torch.int32)
    for row, (own, length) in enumerate(zip(pages, lengths, strict=True), 1):
        table[row, : len(own)] = torch.tensor(own)
        cache[own[-1], :, :, (length - 1) % page_size + 1 :] = torch.nan

    def on_device(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    rows = list(range(1, len(pages) + 1))
    bounds = list(itertools.accumulate(counts[len(decodes) :], initial=len(decodes)))
    batch = Batch(
        tokens=on_device([0] * (sum(counts) + padding)),
        positions=on_device([p for s, n in zip(starts, lengths, strict=True) for p in range(s, n)] + [0] * padding),
        rows=on_device([row for row, count in zip(rows, counts, strict=True) for _ in range(count)] + [0] * padding),
        page_tables=table[None].to(DEVICE),
        chunk_bounds=on_device(bounds + bounds[-1:] * (MAX_CHUNKS + 1 - len(bounds))),
        common_prefixes=shared.to(DEVICE),
        max_decodes=len(decodes) + padding,
        max_chunks=len(chunks) and len(chunks) + padding,
        captured=False,
        layout=Layout(len(decodes), rows, starts, counts, table[None].numpy()),
    )
    queries = poisoned(sum(counts) + padding, spec.heads, spec.head_dim, dtype=spec.dtype)
    queries[: sum(counts)] = randn(sum(counts), spec.heads, spec.head_dim, dtype=spec.dtype)
    return batch, queries, cache, Limits(cache.device, page_size, len(pages), max(lengths))
