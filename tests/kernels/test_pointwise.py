import pytest
import torch

from aserve.kernels.activation import reference_gate, triton_gate
from aserve.kernels.attention.rope import reference_rope_and_cache, triton_rope_and_cache
from aserve.kernels.inputs import reference_begin_step, triton_begin_step
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn, spaced_pages
from tests.tiny import DEVICE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "accumulate"), [(64, False), (2304, True)])
def test_rms_norm(dtype, width, accumulate):
    x, norm_weight = randn(5, width + 16, dtype=dtype)[:, :width], randn(width)
    out = randn(5, width, dtype=dtype) if accumulate else poisoned(5, width, dtype=dtype)
    expected = reference_rms_norm(x.float(), norm_weight, 0.1, out.float() if accumulate else None)
    triton_rms_norm(out, x, norm_weight, 0.1, accumulate)
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(dtype, activation):
    x, out = randn(3, 2 * 1100, dtype=dtype, scale=3), poisoned(3, 1100, dtype=dtype)
    triton_gate(out, x, activation)
    assert_close(out, reference_gate(x.float(), activation), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rotated", "head_norms"),
    [
        (16, 8, 128, 128, True),
        (9, 3, 64, 64, False),
        (4, 4, 96, 96, False),
        (6, 2, 128, 96, False),
        (6, 2, 128, 96, True),
        (16, 2, 80, 20, True),
    ],
)
def test_rotate_and_store(dtype, heads, kv_heads, width, rotated, head_norms):
    page_table = torch.tensor([[0, 0], [3, 1], [2, 4]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1, 2, 2], [15, 16, 0, 31]], dtype=torch.int32, device=DEVICE)
    qkv, cache = randn(4, (heads + 2 * kv_heads) * width, dtype=dtype), randn(5, 2, kv_heads, 16, width, dtype=dtype)
    rest = (page_table, rows, positions, randn(32, rotated), randn(2, width) if head_norms else None, 0.1)
    expected_queries, expected_cache = randn(4, heads, width), cache.float().clone()
    reference_rope_and_cache(expected_queries, qkv.float(), expected_cache, *rest)
    queries = poisoned(4, heads, width, dtype=dtype)
    triton_rope_and_cache(queries, qkv, cache, *rest)
    assert_close(queries, expected_queries, dtype)
    assert_close(cache, expected_cache, dtype)


@pytest.mark.parametrize("store", [reference_rope_and_cache, triton_rope_and_cache])
def test_keys_and_values_are_stored_in_pages_that_lie_apart(store):
    page_table = torch.tensor([[0, 0], [3, 1], [2, 4]], dtype=torch.int32, device=DEVICE)
    rows, positions = torch.tensor([[1, 1, 2, 2], [15, 16, 0, 31]], dtype=torch.int32, device=DEVICE)
    qkv, queries, expected = randn(4, 8 * 32), randn(4, 4, 32), randn(5, 2, 2, 16, 32)
    cache, gaps = spaced_pages(expected, 80)
    rest = (page_table, rows, positions, randn(32, 32), None, 0.0)
    reference_rope_and_cache(queries, qkv, expected, *rest)
    store(queries, qkv, cache, *rest)
    assert_close(cache, expected, cache.dtype)
    assert gaps.isnan().all()


@pytest.mark.parametrize("edit_count", [0, 1500])
def test_begin_step(edit_count):
    def integers(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.int32, device=DEVICE)

    tokens, rows, last_tokens, table = (
        integers(-1, 3, 1100),
        integers(0, 40, 1100),
        integers(5, 99, 40),
        integers(0, 9, 40, 50),
    )
    places = torch.randperm(2000, device=DEVICE)
    triples = torch.stack([places // 50, places % 50, places + 10], dim=1).flatten()
    edits = torch.cat([triples.new_tensor([edit_count]), triples]).int()
    expected_tokens, expected_table = tokens.clone(), table.clone()
    reference_begin_step(expected_tokens, rows, last_tokens, expected_table, edits)
    triton_begin_step(tokens, rows, last_tokens, table, edits)
    assert torch.equal(tokens, expected_tokens)
    assert torch.equal(table, expected_table)
