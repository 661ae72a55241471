"""The Gated DeltaNet kernels against plain torch, which the families' tests compare with transformers."""

import pytest
import torch

from aserve.attention.selfcheck import TOLERANCE
from aserve.kernels.gated_delta.mixer import gated_delta
from aserve.kernels.gated_delta.selfcheck import gated_delta_error, step_error
from aserve.kernels.gated_delta.state import GatedDeltaShape
from aserve.kernels.recurrent.selfcheck import Entry
from tests.tiny import DEVICE

SMALL = GatedDeltaShape(num_k_heads=1, num_v_heads=2, head_k_dim=16, head_v_dim=40, conv_size=4)
STEPS = {
    "decodes": [Entry(start, 1, is_chunk=False) for start in (1, 2, 3, 100)],
    "one token after another owner's state": [Entry(0, 1), Entry(0, 2)],
    "short chunks that go on": [Entry(1, 1), Entry(63, 2), Entry(64, 1, slot_positions=(0, 0, 0, 64))],
    "two snapshots": [Entry(5, 1, is_chunk=False), Entry(50, 150, slot_positions=(64, 192, 0, 0))],
    "a snapshot at the end, and one still to come": [Entry(62, 2, slot_positions=(64, 128, 0, 0))],
    "more chunks than programs": [Entry(60, 5)] * 6,
}


def pool(page_elements=240, gap=16):
    return torch.empty((2, page_elements + gap), device=DEVICE)[:, :page_elements]


@pytest.mark.parametrize("name", STEPS)
def test_step(name):
    assert step_error(SMALL, pool(), torch.float32, STEPS[name]) < 1e-4


@pytest.mark.parametrize("commits", [True, False])
def test_accepted_drafts_are_replayed(commits):
    entries = [Entry(start, size, is_chunk=False, lag=lag) for start, size, lag in [(40, 3, 2), (2, 2, 1), (9, 1, 0)]]
    assert step_error(SMALL._replace(max_drafts=2), pool(), torch.float32, entries, commits) < 1e-4


@pytest.mark.parametrize(("fault", "is_refused"), [(0.0, False), (0.1, True)])
def test_rounding_in_an_output_that_nearly_cancels_is_no_fault(monkeypatch, fault, is_refused):
    """With one key head, as one of 16 ranks has, the made-up step's sixth token has a q·k close to zero."""

    def like_bfloat16_kernels(*args, use_triton, **options):
        out = gated_delta(*(one.float() if torch.is_tensor(one) else one for one in args), **options, use_triton=False)
        if use_triton:
            assert out[5].norm() < 0.05 * out[6].norm()
            out += 0.005
            out[5] += fault
        return out

    monkeypatch.setattr("aserve.kernels.gated_delta.selfcheck.gated_delta", like_bfloat16_kernels)
    error = gated_delta_error(GatedDeltaShape(1, 2, 128, 128, 4, max_drafts=3), torch.empty(2, 4096), torch.bfloat16)
    assert (error > TOLERANCE[torch.bfloat16]) == is_refused


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
@pytest.mark.parametrize("drafts", [0, 3])
def test_true_shapes(dtype, tolerance, drafts):
    shape = GatedDeltaShape(16, 32, 128, 128, 4, drafts)
    assert gated_delta_error(shape, pool(1 << 14, gap=0), dtype) < tolerance
    assert step_error(shape, pool(1 << 14, gap=0), dtype, [Entry(50, 700, slot_positions=(64, 640, 0, 0))]) < tolerance
