"""Drafts never change the output."""

import pytest

from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_greedy_output_is_the_oracles(tmp_path, algorithm, family):
    model = save_tiny_model(tmp_path, family)
    draft = {"speculative_draft_model_path": str(tmp_path)} if algorithm == "STANDALONE" else {}
    settings = {"chunked_prefill_size": 13, "max_total_tokens": 256, "disable_speculative_backoff": True}
    with Harness(tmp_path, speculative_algorithm=algorithm, **draft, **settings) as engine:
        replies = engine.generate(random_prompts(1, 30, 47), 100) + engine.generate(
            random_prompts(9), 50, repetition_penalty=1.0000001
        )
    print([(reply.steps, reply.finish) for reply in replies])
    for reply in replies:
        assert_matches_oracle(model, reply)
