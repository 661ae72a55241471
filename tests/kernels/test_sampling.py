import numpy as np
import pytest
import torch

from aserve.kernels import sampling
from tests.kernels.checks import randn
from tests.tiny import DEVICE

SETTINGS = [  # temperature, top_k, top_p, min_p
    (0.0, 0, 1.0, 0.0),
    (1e-6, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (2.0, 5, 1.0, 0.0),
    (0.7, 0, 0.5, 0.0),
    (1.5, 0, 1.0, 0.2),
    (1.3, 40, 0.9, 0.01),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 0, 1.0, 1.0),
    (9.0, 2, 1.0, 0.0),
    (9.0, 3, 0.9, 0.0),
]


def draw(sample, logits, settings, seeds, positions=7):
    records = np.zeros((len(logits), sampling.RECORD), np.int32)
    records[:, sampling.ROW], records[:, sampling.POSITION] = np.arange(len(logits))[::-1], positions
    records[:, sampling.SETTINGS :] = [
        sampling.encode_settings(*s, seed) for s, seed in zip(settings, seeds, strict=True)
    ]
    results = torch.zeros((len(logits), 2), dtype=torch.int32, device=logits.device)
    last_tokens = results.new_zeros(len(logits))
    sample(results, last_tokens, logits, torch.from_numpy(records).to(logits.device))
    assert torch.equal(last_tokens.flip(0), results[:, 0])
    return results[:, 0].cpu(), results.view(torch.float32)[:, 1].cpu()


@pytest.mark.parametrize(
    ("vocab_size", "repeats"),
    [(100, 3), (9000, 1), *(pytest.param(*case, marks=pytest.mark.gpu) for case in [(151936, 8), (262208, 1)])],
)
@pytest.mark.parametrize("form", ["peaked", "tied", "masked"])
def test_kernel_draws_the_reference_tokens(vocab_size, repeats, form):
    torch.manual_seed(0)
    settings = SETTINGS * repeats
    logits = randn(len(settings), vocab_size, scale=3.0)
    if form == "tied":
        logits = (logits / 4).round()
        settings = [(1.0, *rest) if temperature == 1e-6 else (temperature, *rest) for temperature, *rest in settings]
    if form == "masked":
        logits[:, : vocab_size // 2] = -torch.inf
    seeds = [index * 0x9E3779B97F4A7C15 - 5 for index in range(len(settings))]
    tokens, logprobs = draw(sampling.triton_sample, logits, settings, seeds)
    expected_tokens, expected_logprobs = draw(sampling.reference_sample, logits, settings, seeds)
    assert tokens.tolist() == expected_tokens.tolist()
    assert logprobs.tolist() == pytest.approx(expected_logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("sample", [sampling.triton_sample, sampling.reference_sample])
def test_rows_of_nan_give_nan_and_a_valid_token(sample):
    logits = randn(4, 300)
    logits[0], logits[1], logits[2, 17] = torch.nan, torch.nan, torch.nan
    tokens, logprobs = draw(sample, logits, [SETTINGS[0], SETTINGS[6], SETTINGS[6], SETTINGS[0]], range(4))
    assert all(0 <= token < 300 for token in tokens)
    assert logprobs.isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("setting", "kept"),
    [((1.0, 0, 1.0, 0.0), 6), ((1.0, 4, 1.0, 0.0), 4), ((1.0, 0, 0.7, 0.0), 3), ((1.0, 0, 1.0, 0.5), 2)],
)
def test_draws_follow_the_filtered_distribution(setting, kept, varied):
    draws, probs = 4000, torch.tensor([0.4, 0.25, 0.15, 0.1, 0.07, 0.03])
    seeds, positions = (range(draws), 7) if varied == "seed" else ([1] * draws, np.arange(draws))
    logits = probs.log().repeat(draws, 1).to(DEVICE)
    counts = draw(sampling.sample, logits, [setting] * draws, seeds, positions)[0].bincount(minlength=6)
    expected = draws * probs[:kept] / probs[:kept].sum()
    assert counts[kept:].sum() == 0
    assert ((counts[:kept] - expected) ** 2 / expected).sum() < 20.5  # Chi-squared, 5 degrees, p = 0.001.
