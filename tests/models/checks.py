import json

import pytest

from aserve.messages import LogprobParams
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import DEVICE, HYBRIDS, oracle_logprobs

HTTP_SETTINGS = {
    "device": DEVICE,
    "skip_tokenizer_init": True,
    "chunked_prefill_size": 40,
    "max_running_requests": 8,
    "max_total_tokens": 4096,
}


def assert_serves(folder, model, lengths=(45, 7), **settings):
    with Harness(folder, **{"disable_cuda_graph": True, **settings}) as engine:
        replies = engine.generate(random_prompts(*lengths), 3, logprob_params=LogprobParams(prompt_start=0))
    for reply in replies:
        assert_matches_oracle(model, reply)


def assert_serves_mixed_traffic(engine, model):
    """For chunks of 40 tokens: they run beside decodes and cross a window's edge, and later prompts hit them."""
    prompts, scored = random_prompts(1, 25, 100), LogprobParams(prompt_start=0)
    cold = engine.run([engine.request(prompt, 7 - index, scored) for index, prompt in enumerate(prompts)])
    warm = engine.generate([prompts[2], prompts[2][:90] + prompts[1]], 3)
    for reply in cold + warm:
        assert_matches_oracle(model, reply)
    assert all(reply.prefill.cached_tokens >= 64 for reply in warm)


async def assert_serves_over_http(client, model):
    """For a server with HTTP_SETTINGS. Prompts lie on both sides of the window's edge at 24, and of a chunk's."""

    async def generate(prompts, first_scored):
        budgets = [4 + 3 * index for index in range(len(prompts))]  # So that the batch shrinks one by one.
        options = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": budget} for budget in budgets]
        body = {"input_ids": prompts, "sampling_params": options, "return_logprob": True}
        replies = await client.json("/generate", {**body, "logprob_start_len": first_scored})
        for prompt, budget, reply in zip(prompts, budgets, replies, strict=True):
            tokens, meta = prompt + reply["output_ids"], reply["meta_info"]
            scores = [entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
            assert len(scores) == (budget if first_scored else len(prompt) + budget - 1)
            table = oracle_logprobs(model, tokens)[:-1]
            expected = table[range(len(table)), tokens[1:]]
            assert scores == pytest.approx(expected[-len(scores) :].tolist(), abs=1e-3)
            assert (expected >= table.amax(1) - 1e-3)[-budget:].all()
        return replies

    prompts = random_prompts(1, 23, 24, 25, 41, 72, 150)
    cold = await generate(prompts, 0)
    warm = await generate([prompts[-1], prompts[-1][:140] + prompts[1], prompts[-2] + cold[-2]["output_ids"]], -1)
    has_state = model.config.model_type in HYBRIDS  # Then a hit needs a snapshot, and those are fewer.
    assert [reply["meta_info"]["cached_tokens"] for reply in warm] == ([64, 64, 0] if has_state else [144, 128, 80])


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {name: value for name, value in json.loads(path.read_text()).items() if name not in remove}
    path.write_text(json.dumps({**config, **changes}))
