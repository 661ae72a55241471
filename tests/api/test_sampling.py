"""Sampling fields and logprobs reach the engine, and come back in each dialect's shape."""

import asyncio
import json

import pytest
from pytest import approx

from aserve.engine.logprobs import SLICE_ROWS, PendingLogprobs
from tests.api.models import EOS, OTHER_EOS, STORY, TOKENIZER, script_ids
from tests.api.serving import serving
from tests.tiny import oracle_logprobs

PROMPT = TOKENIZER.encode("A prompt that is long enough to span several chunks and several pages of the cache.").ids
USER = [{"role": "user", "content": "Hi"}]


def close(values):
    return approx(values, abs=1e-4)


async def output_ids(client, **parameters):
    parameters = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True, **parameters}
    reply = await client.json("/generate", {"input_ids": PROMPT, "sampling_params": parameters})
    return [part["output_ids"] for part in reply] if isinstance(reply, list) else reply["output_ids"]


async def test_greedy_in_every_spelling_is_transformers_greedy(tiny, oracle):
    ids = await output_ids(tiny)
    assert ids == oracle_logprobs(oracle, PROMPT + ids)[len(PROMPT) - 1 : -1].argmax(-1).tolist()
    for parameters in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, *({"temperature": t} for t in (1e-40, 1e-6, 1e-4))):
        assert await output_ids(tiny, **{"temperature": 1, **parameters}) == ids


async def test_tiny_temperatures_keep_logprobs_finite(scripted):
    for temperature in (1e-40, 1e-7, 1e-6, 1e-5, 1e-3):
        (choice,) = (await scripted.complete(prompt="<story>", temperature=temperature, logprobs=3))["choices"]
        assert choice["text"] == STORY
        assert choice["logprobs"]["token_logprobs"] == close([0] * 8)
        assert all(-9999 <= logprob <= 0 for top in choice["logprobs"]["top_logprobs"] for logprob in top.values())


async def test_requests_with_different_settings_equal_their_solo_runs(tiny):
    settings = [
        {"max_new_tokens": 40},
        {"frequency_penalty": -2, "max_new_tokens": 20},
        {"presence_penalty": -2, "max_new_tokens": 25},
        {"repetition_penalty": 0.1, "max_new_tokens": 17},
        {"logit_bias": {"77": 100}},
        {"temperature": 1, "top_k": 20, "sampling_seed": 1},
        {"temperature": 1, "top_p": 0.5, "sampling_seed": 2, "max_new_tokens": 30},
    ]
    alone = [await output_ids(tiny, **parameters) for parameters in settings]
    assert await asyncio.gather(*(output_ids(tiny, **parameters) for parameters in settings)) == alone
    assert [ids for ids in alone if ids == alone[0][: len(ids)]] == alone[:1]
    assert alone[4] == [77] * 12


async def test_seeded_choices_differ_repeat_and_finish_on_their_own(tiny):
    parameters = {"temperature": 1, "sampling_seed": 5, "n": 6, "ignore_eos": False, "stop_token_ids": list(range(50))}
    choices = await output_ids(tiny, **parameters)
    assert len(set(map(tuple, choices))) == 6
    assert len(set(map(len, choices))) > 1
    assert await output_ids(tiny, **parameters) == choices


async def test_only_chats_take_defaults_from_the_generation_config(tiny):
    for path, body, distinct in (
        ("/v1/chat/completions", {"messages": USER}, 1),
        ("/v1/chat/completions", {"messages": USER, "top_k": -1}, 3),
        ("/v1/completions", {"prompt": "Hi"}, 3),
    ):
        reply = await tiny.json(path, {**body, "n": 3, "seed": 0, "max_tokens": 8, "return_token_ids": True})
        assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == distinct


async def test_min_tokens_holds_off_eos_unless_a_grammar_is_complete(scripted):
    assert (await scripted.complete(prompt="Hi"))["usage"]["completion_tokens"] == 1
    assert (await scripted.complete(prompt="Hi", min_tokens=5))["usage"]["completion_tokens"] == 6
    assert await scripted.text(prompt="Hi", regex="ab", min_tokens=9) == ("ab", "stop")
    eager = {"prompt": "Hi", "regex": "a+", "min_tokens": 5, "logit_bias": {EOS: 100}}
    assert await scripted.text(**eager) == await scripted.text(**eager, ignore_eos=True) == ("aaaaa", "stop")


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "yes|no"},
        {"guided_regex": "yes|no"},
        {"guided_choice": ["yes", "no"]},
        {"ebnf": 'root ::= "yes" | "no"'},
        {"guided_grammar": 'root ::= "yes" | "no"'},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"regex": "yes|no"}, "ignore_eos": True},
    ],
)
async def test_text_constraints_mask_every_eos_until_they_are_met(tiny, constraint):
    text, reason = await tiny.text(prompt="Hi", logit_bias={EOS: 50, OTHER_EOS: 60}, **constraint)
    assert (text in ("yes", "no"), reason) == (True, "stop")


async def test_each_prompt_of_a_batch_follows_its_own_grammar(scripted):
    parameters = [{"regex": pattern, "temperature": 0, "n": 2} for pattern in ("ab", None, "cd", "ab")]
    replies = await scripted.json("/generate", {"text": ["<story>"] * 4, "sampling_params": parameters})
    assert [reply["text"] for reply in replies] == [text for text in ("ab", STORY, "cd", "ab") for _ in range(2)]


async def test_schemas_in_every_spelling(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    for constraint in (
        {"json_schema": json.dumps(schema)},
        {"guided_json": schema},
        {"structured_outputs": {"json": schema}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}},
    ):
        reply = await tiny.complete(prompt="Hi", max_tokens=400, temperature=1, n=2, **constraint)
        assert all(json.loads(choice["text"]) in ({"ok": True}, {"ok": False}) for choice in reply["choices"])


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt_alike_cold_and_cached(tiny, oracle, max_tokens):
    expected = oracle_logprobs(oracle, PROMPT)
    assert await tiny.status("/flush_cache") == 200
    for _ in range(2):
        (choice,) = (await tiny.complete(prompt=[PROMPT], echo=True, logprobs=1, max_tokens=max_tokens))["choices"]
        columns = choice["logprobs"]
        assert {len(column) for column in columns.values()} == {len(PROMPT) + max_tokens}
        assert (columns["token_logprobs"][0], columns["top_logprobs"][0]) == (None, None)
        scored = columns["token_logprobs"][1 : len(PROMPT)]
        assert scored == close([expected[i, token].item() for i, token in enumerate(PROMPT[1:])])
        best = [max(top.values()) for top in columns["top_logprobs"][1:]]
        assert best == close(expected.max(-1).values.tolist()[: len(best)])
        assert not max_tokens or best[-1] == columns["token_logprobs"][-1]


async def test_a_prompt_that_fills_context_and_pool_is_scored_in_slices(random_folder, oracle, monkeypatch):
    rows, start = [], PendingLogprobs.__init__
    prompt = (PROMPT * 7)[:512]
    async with serving(random_folder, max_total_tokens=512, chunked_prefill_size=-1) as client:
        monkeypatch.setattr(PendingLogprobs, "__init__", lambda *given: rows.append(len(given[1])) or start(*given))
        (choice,) = (await client.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=0))["choices"]
    expected = oracle_logprobs(oracle, prompt)[range(511), prompt[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == close(expected.tolist())
    assert max(rows) <= SLICE_ROWS < sum(rows)


async def test_native_logprobs(tiny, oracle):
    body = {
        "input_ids": PROMPT,
        "sampling_params": {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": 70,
        "top_logprobs_num": 3,
        "token_ids_logprob": [9, 7],
        "return_text_in_logprobs": True,
    }
    reply = await tiny.json("/generate", body)
    meta, tokens = reply["meta_info"], PROMPT + reply["output_ids"]
    expected = oracle_logprobs(oracle, tokens)
    chosen, top, asked = (
        meta[f"input_{name}_logprobs"] + meta[f"output_{name}_logprobs"] for name in ("token", "top", "token_ids")
    )
    assert (chosen[0], top[0], asked[0]) == ([None, PROMPT[70], TOKENIZER.decode([PROMPT[70]])], None, None)
    assert [token for _, token, _ in chosen] == tokens[70:]
    for offset, row in enumerate(expected[70:-1], 1):
        assert chosen[offset][0] == close(row[tokens[70 + offset]].item())
        assert [token for _, token, _ in top[offset]] == row.topk(3).indices.tolist()
        assert [logprob for logprob, _, _ in asked[offset]] == close(row[[9, 7]].tolist())
    last = (await tiny.events("/generate", body))[-1]["meta_info"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        assert [triple[1:] for triple in last[name]] == [triple[1:] for triple in meta[name]]
    for start, count in ((-1, 0), (len(PROMPT) - 1, 1), (len(PROMPT), 0)):
        reply = await tiny.json("/generate", {**body, "logprob_start_len": start})
        assert len(reply["meta_info"]["input_token_logprobs"]) == count


async def test_forbidden_tokens_have_finite_logprobs(tiny):
    (choice,) = (await tiny.complete(prompt="Hi", regex="a", logprobs=5, temperature=1, top_k=2))["choices"]
    assert sorted(choice["logprobs"]["top_logprobs"][0].values()) == close([-9999] * 4 + [0])


async def test_parts_of_a_character_report_their_true_bytes_and_offsets(scripted):
    body = {"messages": USER, "chat_template_kwargs": {"cue": "euro"}, "logprobs": True, "top_logprobs": 2}
    entries = (await scripted.json("/v1/chat/completions", body))["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "cost: € each</s>".encode()
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)
    chunks = [event["choices"][0]["logprobs"] for event in await scripted.events("/v1/chat/completions", body)]
    assert [entry["bytes"] for chunk in chunks if chunk for entry in chunk["content"]] == [e["bytes"] for e in entries]

    prompt = [*TOKENIZER.encode("ab").ids, script_ids("euro")[0]]
    (choice,) = (await scripted.complete(prompt=prompt, echo=True, logprobs=0))["choices"]
    assert choice["text"] == "abcost: € each"
    partial = ["bytes:\\xe2", "bytes:\\x82", "bytes:\\xac"]
    assert choice["logprobs"]["tokens"] == ["<s>", "a", "b", "cost: ", *partial, " each", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 8, 8, 8, 9, 14]
    (choice,) = (await scripted.complete(prompt="a<|end|>b", echo=True, logprobs=0, max_tokens=0))["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 8]
