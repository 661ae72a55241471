import pytest
import torch

from aserve.attention.base import AttentionSpec
from aserve.attention.selfcheck import TOLERANCE
from aserve.kernels.attention import indexer, sparse_mla
from aserve.kernels.attention.sparse_selfcheck import SparseShape, sparse_error
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn, spaced_pages
from tests.kernels.steps import make_step
from tests.tiny import DEVICE

TOP_K = 40
STEPS = {"one decode": {"decodes": [300]}, "mixed": {"decodes": [0, 39, 40, 600], "chunks": [(38, 4)], "padding": 2}}


def paged(heads, head_dim, dtype, step):
    """Queries, a cache with NaN in its free slots and between its pages, the step's tables, and its real tokens."""
    torch.manual_seed(0)
    batch, queries, cache, _ = make_step(AttentionSpec(heads, 1, head_dim, 0, dtype, 1.0, latent=True), **STEPS[step])
    tables = (batch.page_tables[0], batch.rows, batch.positions)
    return queries, spaced_pages(cache, 32)[0], tables, sum(batch.layout.counts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_cache(dtype, interleaved):
    raw_queries, cache, tables, count = paged(3, 24, dtype, "mixed")
    keys, cos_sin_cache, results = randn(len(raw_queries), 24, dtype=dtype), randn(601, 12), []
    for run in (indexer.triton_indexer_rope_and_cache, indexer.reference_indexer_rope_and_cache):
        queries, (own, gaps) = poisoned(*raw_queries.shape, dtype=dtype), spaced_pages(cache, 32)
        run(queries, raw_queries, keys, own, *tables, cos_sin_cache, interleaved)
        assert gaps.isnan().all()
        results.append((queries[:count], own[1:].nan_to_num(7.0)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("scores", ["distinct", "tied", "negative", "zero"])
def test_selection(dtype, step, scores, monkeypatch):
    monkeypatch.setattr(indexer, "SCORES_BYTES", 8000)  # Three tokens at a time.
    queries, cache, tables, _ = paged(5, 24, dtype, step)
    weights = randn(len(queries), 9, dtype=dtype)[:, 4:]
    if scores != "distinct":
        queries, cache, weights = queries.round_(), cache.round_(), weights.round_()
    if scores in ("negative", "zero"):
        weights.abs_().add_(1).mul_(-1.0 if scores == "negative" else -0.0)
    actual, expected = (torch.full((len(queries), TOP_K), -1, dtype=torch.int32, device=DEVICE) for _ in range(2))
    indexer.triton_select_keys(actual, queries, weights, cache, *tables)
    indexer.reference_select_keys(expected, queries, weights, cache, *tables)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", STEPS)
def test_attention(dtype, step):
    queries, cache, tables, count = paged(20, 24 + 8, dtype, step)
    chosen = [torch.randperm(max(position + 1, TOP_K))[:TOP_K].sort().values for position in tables[2].tolist()]
    selected = torch.stack(chosen).int().to(DEVICE)
    actual, expected = (poisoned(len(queries), 20, 24, dtype=dtype) for _ in range(2))
    sparse_mla.triton_sparse_mla(actual, queries, cache, selected, *tables, 0.3)
    sparse_mla.reference_sparse_mla(expected, queries, cache, selected, *tables, 0.3)
    assert_close(actual[:count], expected[:count], dtype)


def test_the_starts_check_passes_the_kernels_and_finds_a_wrong_selection(monkeypatch):
    shape, pool = SparseShape(4, 32, 8, 6, 16, 24, interleaved=True), randn(1, 1, 1, 16, 40)
    assert sparse_error(shape, pool, torch.float32) < TOLERANCE[torch.float32]
    monkeypatch.setattr(indexer, "reference_rotate", lambda x, cos_sin, interleaved: x)
    assert sparse_error(shape, pool, torch.float32) == 1.0


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "index_heads", "interleaved"), [(128, 64, False), (16, 64, False), (8, 32, True)])
def test_published_shapes(heads, index_heads, interleaved, cache_dtype):
    if cache_dtype.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs 8-bit floats")
    shape, pool = SparseShape(heads, 512, 64, index_heads, 128, 2048, interleaved), randn(1, 1, 1, 16, 576)
    assert sparse_error(shape, pool.to(cache_dtype), torch.bfloat16) < TOLERANCE[torch.bfloat16]
