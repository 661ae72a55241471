"""Speculation through the server: text stops, grammars and the acceptance figures."""

import json
import re

import pytest

from tests.api.models import VOCAB_SIZE, save_tokenizer
from tests.api.serving import Client, serving_in_thread
from tests.engine.speculation.pairs import ALGORITHMS, RECIPES, make_pair

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 9}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=ALGORITHMS)
def urls(request, tmp_path_factory):
    pair = make_pair(tmp_path_factory.mktemp("served"), **RECIPES[request.param], vocab_size=VOCAB_SIZE)
    save_tokenizer(pair.folder)
    settings = {**pair.settings, "speculative_algorithm": request.param.lower(), "disable_speculative_backoff": True}
    with serving_in_thread(pair.folder) as plain, serving_in_thread(pair.folder, **settings) as drafting:
        yield plain, drafting


@pytest.fixture
async def generate(urls):
    """Returns the drafting server's replies, once they have proved equal to the plain one's."""

    async def generate(*parameters):
        chosen = [{"temperature": 0, "max_new_tokens": 24, **own} for own in parameters]
        body = {"text": ["Hello"] * len(chosen), "sampling_params": chosen, "return_logprob": True}
        expected, replies = [await client.json("/generate", body) for client in (plain, drafting)]
        for ours, theirs in zip(replies, expected, strict=True):
            assert (ours["text"], ours["output_ids"]) == (theirs["text"], theirs["output_ids"])
            for name in ("finish_reason", "completion_tokens"):
                assert ours["meta_info"][name] == theirs["meta_info"][name]
            assert [token for _, token, _ in ours["meta_info"]["output_token_logprobs"]] == ours["output_ids"]
            assert "spec_verify_ct" not in theirs["meta_info"]
        return replies

    async with Client(urls[0]) as plain, Client(urls[1]) as drafting:
        yield generate
        await drafting.until_load(0)


async def test_acceptance_figures(urls, generate):
    """The first test of its server, so the server's figures are those of this request."""
    (reply,) = await generate({"ignore_eos": True, "max_new_tokens": 60})
    steps, rate, length = (reply["meta_info"][f"spec_{name}"] for name in ("verify_ct", "accept_rate", "accept_length"))
    assert length > 1
    assert 55 <= round(steps * length) <= 59  # The first token has no drafts, and the last few may lack room for any.
    assert (length - 1) / 3 <= rate + 1e-9 <= 1.25 * (length - 1) / 3
    async with Client(urls[1]) as client:
        assert (await client.metrics())["sglang:spec_accept_length"] == length
        assert (await client.json("/server_info"))["internal_states"][0]["avg_spec_accept_length"] == length


async def test_stop_strings_inside_an_accepted_run(generate):
    letters = {"regex": "[a-d]{40}", "temperature": 1.0, "sampling_seed": 1}
    (whole,) = await generate(letters)
    stopped = await generate(*({**letters, "stop": whole["text"][start : start + 3]} for start in range(12)))
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in stopped} == {"stop"}


async def test_grammars_that_forbid_drafts_or_end_among_them(generate):
    anything = r"[^\n]"  # Among these drafts are accepted; the fixed parts forbid them.
    patterns = [f"{anything}{{{count}}}" for count in range(1, 7)] + [f"({anything}{{3}}-yes-){{2}}"]
    *matches, record, least = await generate(
        *({"regex": pattern, "max_new_tokens": 60} for pattern in patterns),
        {"json_schema": json.dumps(SCHEMA), "max_new_tokens": 200},
        {"regex": f"{anything}*", "min_new_tokens": 9, "logit_bias": {"2": 100}},
    )
    for pattern, reply in zip(patterns, matches, strict=True):
        assert re.fullmatch(pattern, reply["text"])
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    assert json.loads(record["text"]).keys() == {"word", "sure"}
    assert least["meta_info"]["completion_tokens"] == 10
    assert any(reply["meta_info"]["spec_accept_rate"] for reply in matches)
    assert matches[-1]["meta_info"]["spec_accept_rate"] < 1


async def test_prompt_plus_budget_may_equal_the_context_and_not_exceed_it(urls):
    async with Client(urls[1]) as client:
        for budget in (11, 12):
            reply = await client.complete(prompt=[5] * 500, max_tokens=budget, ignore_eos=True)
            assert reply["usage"]["total_tokens"] == 500 + budget
        assert "512 tokens" in await client.refusal("/v1/completions", {"prompt": [5] * 500, "max_tokens": 13})
