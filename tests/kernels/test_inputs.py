import pytest
import torch

from aserve.kernels.inputs import reference_begin_step, triton_begin_step
from tests.tiny import DEVICE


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
