"""The Mamba-2 kernels against plain torch, which the families' tests compare with transformers."""

import pytest
import torch

from aserve.kernels.mamba.selfcheck import mamba_error
from aserve.kernels.mamba.state import MambaShape
from aserve.kernels.recurrent.selfcheck import Entry
from tests.kernels.test_gated_delta import STEPS, pool

SMALL = MambaShape(num_heads=2, num_groups=1, head_dim=40, state_dim=24, conv_size=4)
TRUE_SHAPES = {
    "Nemotron 3 Nano": MambaShape(64, 8, 64, 128, 4),
    "Nemotron Nano 2, one rank of two": MambaShape(64, 4, 80, 128, 4),
    "Granite 4.0 H Tiny": MambaShape(48, 1, 64, 128, 4),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(name):
    assert mamba_error(SMALL, pool(), torch.float32, STEPS[name]) < 1e-4


def test_the_start_up_check_with_several_groups():
    assert mamba_error(MambaShape(4, 2, 8, 16, 3, max_drafts=1), pool(), torch.float32) < 1e-4


@pytest.mark.parametrize("commits", [True, False])
def test_accepted_drafts_are_replayed(commits):
    entries = [Entry(40, 3, is_chunk=False, lag=2), Entry(2, 2, is_chunk=False, lag=1), Entry(9, 1, is_chunk=False)]
    assert mamba_error(SMALL._replace(max_drafts=2), pool(), torch.float32, entries, commits) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("model", TRUE_SHAPES)
def test_true_shapes(model, dtype, tolerance, drafts):
    shape, pages = TRUE_SHAPES[model]._replace(max_drafts=drafts), pool(1 << 12, gap=0)
    assert mamba_error(shape, pages, dtype) < tolerance
    assert mamba_error(shape, pages, dtype, [Entry(50, 700, slot_positions=(64, 640, 0, 0))]) < tolerance
