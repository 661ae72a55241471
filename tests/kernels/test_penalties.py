import pytest
import torch

from aserve.engine.penalties import PenaltyTables
from aserve.kernels import penalties, sampling
from aserve.scheduling.step import Penalties, RowInit
from tests.kernels.checks import randn
from tests.tiny import DEVICE

VOCAB_SIZE = 5003
BY_ROW = {
    1: Penalties(1.3, 0.5, -0.2, ((7, 2.0), (5002, -1.0)), output=[7, 7, 9, 4100]),
    2: Penalties(min_length=12, stop_token_ids=frozenset({3, 4, 5002})),
    4: Penalties(0.5, 1.0, 0.25),
}
# By sample: the row, the position, the step's token and the sampled one. Row 1 rejects its third draft.
SAMPLES = [(1, 9, 9, 11), (1, 10, 11, 11), (1, 11, 11, 7), (1, 12, 9, 8), (3, 5, 1, 2), (2, 11, 1, 6), (2, 12, 6, 6)]
SAMPLES += [(4, 3, 50, 5002), (0, 0, 0, 0), (0, 0, 0, 0)]
DRAFTS = [[], [11], [11, 11], [11, 11, 9], [], [], [6], [], [], []]
ACCEPTED = {1: [11, 11, 7], 2: [6, 6], 4: [5002]}


def by_definition(logits, own, output, position):
    counts = torch.bincount(torch.tensor(own.output + output, dtype=torch.long), minlength=VOCAB_SIZE)
    penalized = torch.where(logits > 0, logits / own.repetition, logits * own.repetition) - own.presence
    logits = torch.where(counts > 0, penalized, logits) - own.frequency * counts
    for token, bias in own.logit_bias:
        logits[token] += bias
    logits[list(own.stop_token_ids) if position < own.min_length else []] = -torch.inf
    return logits


@pytest.mark.parametrize("form", ["triton", "reference"])
def test_drafts_count_for_their_samples_and_stay_only_if_accepted(form):
    tables = PenaltyTables(5, VOCAB_SIZE, torch.device(DEVICE))
    tables.admit([RowInit(row, 99, penalties=BY_ROW[1]) for row in (3, 4)])  # Their rows' earlier requests.
    tables.admit([RowInit(row, 99, penalties=BY_ROW.get(row)) for row in range(1, 5)])
    assert tables.rows == BY_ROW.keys()
    samples = torch.tensor(SAMPLES, dtype=torch.int32, device=DEVICE)
    records, results = samples.new_zeros(len(samples), sampling.RECORD), samples[:, 3:].repeat(1, 2)
    records[:, :2], tokens = samples[:, :2], samples[:, 2].contiguous()

    for accepted in ({}, ACCEPTED):
        logits = randn(len(samples), VOCAB_SIZE)
        expected = [
            by_definition(own, BY_ROW.get(row, Penalties()), accepted.get(row, []) + drafts, position)
            for own, (row, position, _, _), drafts in zip(logits.cpu(), SAMPLES, DRAFTS, strict=True)
        ]
        getattr(penalties, f"{form}_apply_penalties")(logits, tables.state, records, tokens)
        torch.testing.assert_close(logits.cpu(), torch.stack(expected))
        getattr(penalties, f"{form}_record_tokens")(tables.state, results, records, tokens)
