import math
from dataclasses import replace

import pytest
import torch

from aserve.attention.base import AttentionSpec, ImageInputs
from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.kernels.attention.mla_tail import attend_recent
from tests.kernels.checks import assert_close, randn
from tests.kernels.steps import make_step


def spec(heads, kv_heads, width, v_head_dim=None, **options):
    latent = v_head_dim is not None
    return AttentionSpec(
        heads, kv_heads, width, v_head_dim or width, torch.float32, 2 * width**-0.5, latent=latent, **options
    )


def check(spec, padding=0, spans=(), **step):
    """`spans` are ranges of the step's tokens that attend both ways."""
    batch, queries, cache, limits = make_step(spec, padding=padding, **step)
    if spans:
        batch.images = ImageInputs(None, None, torch.zeros_like(batch.positions), None)
        for first, end in spans:
            batch.images.span_ends[first:end] = batch.positions[end - 1] + 1
    sinks = 3 + randn(spec.heads) if spec.sinks else None
    reference = TorchBackend(replace(spec, dtype=torch.float32), limits)
    expected = reference.bind(batch)(queries.float(), cache.float(), sinks)
    actual = TritonBackend(spec, limits).bind(batch)(queries, cache, sinks)
    real = len(queries) - padding
    assert_close(actual[:real], expected[:real], spec.dtype)


SMALL = {
    "grouped": spec(4, 2, 32),
    "odd group and width": spec(3, 1, 24),
    "narrow": spec(2, 2, 8),
    "window and softcap": spec(2, 1, 16, window=70, softcap=2.0),
    "sinks": spec(4, 2, 16, sinks=True),
    "latent": spec(5, 1, 48, 32),
    "more heads than a tile": spec(70, 1, 24, 16),
}

TRUE = {
    "32x8x128": spec(32, 8, 128),
    "16x8x128": spec(16, 8, 128),
    "9x3x64": spec(9, 3, 64),
    "28x4x128": spec(28, 4, 128),
    "32x16x128 window softcap": spec(32, 16, 128, window=700, softcap=5.0),
    "32x32x96": spec(32, 32, 96),
    "8x4x256 window softcap": spec(8, 4, 256, window=700, softcap=5.0),
    "64x8x64 window sinks": spec(64, 8, 64, window=128, sinks=True),
    "16x2x512": spec(16, 2, 512),
    "latent 16x576": spec(16, 1, 576, 512),
    "latent 128x576": spec(128, 1, 576, 512),
    "latent 40x288": spec(40, 1, 288, 256),
}


@pytest.mark.parametrize("name", SMALL)
def test_mixed_step_with_padding(name):
    chunks = [(0, 5), (150, 3)] if SMALL[name].heads > 8 else [(0, 75), (200, 37), (16, 1)]
    check(SMALL[name], decodes=[0, 68, 69, 70, 300], chunks=chunks, padding=3)


@pytest.mark.parametrize("name", ["grouped", "odd group and width", "window and softcap", "sinks", "latent"])
def test_decodes_that_share_prefixes(name):
    decodes = [144 + 7 * index for index in range(11)] + [40, 32, 33, 5]
    check(SMALL[name], decodes=decodes, common_prefixes=[(0, 11, 144), (11, 14, 32)], padding=1)


@pytest.mark.parametrize(
    "shape",
    [
        SMALL["grouped"],
        SMALL["window and softcap"],
        pytest.param(replace(TRUE["8x4x256 window softcap"], dtype=torch.bfloat16), marks=pytest.mark.gpu),
    ],
)
def test_spans_that_attend_both_ways(shape):
    """One span crosses several tiles, one begins before its chunk, and one ends its chunk."""
    spans = [(6, 110), (112, 115), (132, 150), (160, 172)]
    step = {"decodes": [5, 90], "chunks": [(0, 130), (200, 40)], "padding": 3}
    check(replace(shape, bidirectional_images=True), spans=spans, **step)


def test_step_of_padding_alone_beside_a_chunk():
    check(SMALL["grouped"], chunks=[(3, 20)], padding=4, page_size=1)


@pytest.mark.parametrize("name", ["latent", "more heads than a tile"])
def test_recent_keys_join_a_result_over_the_earlier_ones(name):
    shape, positions, seen = SMALL[name], [0, 18, 40, 90], [1, 15, 41, 50]
    batch, queries, cache, limits = make_step(shape, decodes=positions)
    expected = TorchBackend(shape, limits).bind(batch)(queries, cache)
    out, lse = torch.empty_like(expected), torch.empty_like(expected[..., 0])
    for token, count in enumerate(seen):
        keys = cache[batch.page_tables[0, token + 1], 0, 0].flatten(0, 1)[:count]
        scores = queries[token] @ keys.T * shape.scale
        out[token] = scores.softmax(1) @ keys[:, : shape.v_head_dim]
        lse[token] = scores.logsumexp(1) / math.log(2)
    step = {"page_table": batch.page_tables[0], "rows": batch.rows, "positions": batch.positions, "scale": shape.scale}
    attend_recent(out, lse=lse, seen=batch.rows.new_tensor(seen), queries=queries, keys=cache[:, 0], **step)
    assert_close(out, expected, shape.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRUE)
def test_true_shapes(name):
    shape = replace(TRUE[name], dtype=torch.bfloat16)
    check(shape, decodes=[5000])
    check(shape, decodes=[0, 698, 699, 700, 2100], chunks=[(0, 1000), (2048, 64), (1500, 1), (650, 333)], padding=2)
    check(shape, decodes=[17], chunks=[(0, 2700), (1500, 333)], padding=2)
    check(
        shape,
        decodes=[1024 + 3 * index for index in range(100)],
        common_prefixes=[(0, 9, 1024), (9, 60, 512)],
        padding=12,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 48, 80, 112, 160, 192])
def test_other_widths(width):
    check(replace(spec(32, 8, width), dtype=torch.bfloat16), decodes=[0, 900], chunks=[(0, 1400), (800, 64)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["32x8x128", "8x4x256 window softcap", "latent 16x576"])
def test_other_types(name, dtype):
    check(replace(TRUE[name], dtype=dtype), decodes=[0, 900], chunks=[(0, 100), (800, 64)])
