"""Wrong drafts are only rejected, so equal output cannot reveal them. Here their logits meet a reference."""

from itertools import pairwise

import pytest
import torch

from aserve.engine.speculation.drafters import ModelDrafter
from aserve.kernels import sampling
from tests.engine.speculation.pairs import RECIPES, make_pair
from tests.harness import random_prompts
from tests.tiny import HYBRIDS, oracle_logprobs

CASES = {
    **{name: recipe for name, recipe in RECIPES.items() if name != "NGRAM"},
    "Qwen's MTP": {"algorithm": "NEXTN", "family": "qwen3_5_moe_text", "export": False},
    "GLM's MTP": {"algorithm": "NEXTN", "family": "glm4_moe", "export": False},
    "GLM's MTP with latent attention": {"algorithm": "NEXTN", "family": "glm4_moe_lite", "export": False},
    "DeepSeek's MTP with sparse attention": {"algorithm": "NEXTN", "family": "deepseek_v32", "export": False},
    "GLM's MTP with sparse attention": {"algorithm": "NEXTN", "family": "glm_moe_dsa", "export": False},
    "Nemotron's MTP": {"algorithm": "NEXTN", "family": "nemotron_h", "export": False},
    "a draft with Mamba": {"algorithm": "STANDALONE", "family": "granitemoehybrid", "noise": 0.005},
    "a draft with recurrent state": {"algorithm": "STANDALONE", "family": "qwen3_5_text"},
    "EAGLE without a bias": {"algorithm": "EAGLE", "head_options": {"bias": False}},
    "EAGLE3 on the usual layers": {"algorithm": "EAGLE3", "num_hidden_layers": 8},
}
STEPS = 3


@pytest.fixture
def drawn(monkeypatch):
    """For one request at a time: the position, the logits and the token of every draft."""
    found, draw = [], ModelDrafter._sample

    def draw_and_note(self, inputs, hidden, next_tokens):
        draw(self, inputs, hidden, next_tokens)
        if inputs.rows[0]:
            position = int(inputs.records[0, sampling.POSITION])
            token = next_tokens[inputs.rows[0], position - inputs.positions[0]]
            found.append((position, self._draft.compute_logits(hidden)[0].cpu(), int(token)))

    monkeypatch.setattr(ModelDrafter, "_sample", draw_and_note)
    return found


def reference_logprobs(draft, tokens, drafts):
    if hasattr(draft, "chain"):
        return draft.chain(tokens, drafts).log_softmax(-1)
    return oracle_logprobs(draft, tokens + drafts[:-1])[-len(drafts) :]


@pytest.mark.parametrize("name", CASES)
def test_draft_logits_across_chunks_rounds_and_a_prefix_hit(tmp_path, drawn, name):
    pair = make_pair(tmp_path, **CASES[name])
    (prompt,) = random_prompts(41)
    with pair.drafting(chunked_prefill_size=13, speculative_num_steps=STEPS, device="cpu") as engine:
        cold, warm = (engine.generate([prompt], budget)[0] for budget in (48, 12))
    assert warm.prefill.cached_tokens == (0 if CASES[name].get("family") in HYBRIDS else 32)
    tokens, advances = prompt + cold.tokens, set()
    rounds = [list(zip(*drawn[first : first + STEPS], strict=True)) for first in range(0, len(drawn), STEPS)]
    for (positions, logits, drafts), (later, _, _) in pairwise(rounds):
        if positions[-1] < len(tokens) - 1:  # The last rounds reach past the request's pages.
            expected = reference_logprobs(pair.draft, tokens[: positions[0]], list(drafts))
            torch.testing.assert_close(torch.stack(logits).log_softmax(-1), expected, atol=1e-3, rtol=0)
            assert list(drafts) == expected.argmax(-1).tolist()
            advances.add(later[0] - positions[0])
    assert 1 in advances and advances & {2, 3}, "it must meet both rejection and partial acceptance"
