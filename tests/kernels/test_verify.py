import pytest
import torch

from aserve.kernels import verify
from aserve.kernels.sampling import RECORD
from tests.tiny import DEVICE


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("place", [verify.reference_place_drafts, verify.triton_place_drafts])
def test_pending_tokens_get_their_values_and_positions(place):
    tokens, positions = integers([-1, -2, -3, -1, 7, 0] * 50), integers([90, 91, 92, 93, 4, 0] * 50)
    next_tokens = integers([[0, 0, 0], [11, 12, 13], [21, 22, 23]])
    place(tokens, positions, integers([2, 2, 2, 1, 1, 0] * 50), next_tokens, integers([0, 30, 40]))
    assert tokens.tolist() == [21, 22, 23, 11, 7, 0] * 50
    assert positions.tolist() == [40, 41, 42, 30, 4, 0] * 50


@pytest.mark.parametrize("accept", [verify.reference_accept, verify.triton_accept])
def test_acceptance_ends_at_the_first_wrong_draft(accept):
    next_tokens = integers([[9, 9, 9], [9, 1, 2], [9, 0, 5], [9, 7, 8], [9, 3, 3]])
    # All accepted; a right draft behind a wrong one; a shorter chain; the end of a prompt; padding.
    requests = integers([[1, 0, 3, 0, 0], [2, 3, 3, 3, 0], [3, 6, 2, 6, 0], [4, 8, 1, 10, 0], [0, 0, 0, 0, 0]])
    results = integers([[token, -1] for token in (1, 2, 3, 4, 5, 6, 7, 8, 3)])
    records = integers([[sample] * RECORD for sample in range(9)])
    next_positions, shifted_tokens = integers([0] * 5), integers([-1] * 11)
    last_accepted, draft_records = integers([[0] * 3] * 5), integers([[-1] * RECORD] * 5)
    step = (results, records, integers(list(range(100, 111))))
    accept(requests, step, (next_tokens, next_positions, shifted_tokens, last_accepted, draft_records))
    assert last_accepted.tolist() == [[3, 103, 2], [4, 104, 3], [8, 108, 7], [3, 111, 10], [0, 101, 0]]
    assert next_tokens[1:].tolist() == [[3, 1, 2], [4, 0, 5], [8, 7, 8], [3, 3, 3]]
    assert next_positions[1:].tolist() == [103, 104, 108, 111]
    assert shifted_tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, -1, -1, 3]
    assert draft_records.tolist() == [[first] * RECORD for first in (0, 3, 6, 8, 0)]
