"""The shapes of replies, and the flags that change them."""

import logging

import pytest

import aserve
from tests.api.models import BOS, EOS, STORY, TOKENIZER, script_ids
from tests.api.serving import eventually, serving

USER = [{"role": "user", "content": "Hi"}]


async def test_generate_streams_are_cumulative(scripted):
    events = await scripted.events("/generate", {"text": "<story>"})
    assert all(STORY.startswith(event["text"]) for event in events)
    assert all(len(event["output_ids"]) == event["meta_info"]["completion_tokens"] for event in events)
    assert all(event["meta_info"]["finish_reason"] is None for event in events[:-1])
    assert (events[-1]["text"], events[-1]["output_ids"]) == (STORY, [*script_ids("story"), EOS])
    assert events[-1]["meta_info"]["e2e_latency"] > 0


async def test_generate_batches_are_flat_and_prompt_major(scripted):
    parameters = [{"n": 2, "max_new_tokens": 1}, {"n": 2}]
    body = {"text": ["<story>", "<other>"], "sampling_params": parameters, "return_logprob": [False, True], "rid": "r"}
    replies = await scripted.json("/generate", body)
    assert [reply["text"] for reply in replies] == ["Once", "Once", "Bye", "Bye"]
    assert [reply["meta_info"]["id"] for reply in replies] == ["r_0_0", "r_0_1", "r_1_0", "r_1_1"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [False, False, True, True]
    assert replies[0]["meta_info"]["finish_reason"] == {"type": "length", "length": 1}
    last = {event["index"]: event["text"] for event in await scripted.events("/generate", body)}
    assert last == {0: "Once", 1: "Once", 2: "Bye", 3: "Bye"}


async def test_default_max_tokens(tiny):
    for parameters, length in (({}, 128), ({"max_new_tokens": None}, 212)):
        body = {"input_ids": [5] * 300, "sampling_params": {**parameters, "ignore_eos": True}}
        assert len((await tiny.json("/generate", body))["output_ids"]) == length
    chat = {"messages": [{"role": "user", "content": "a" * 480}], "ignore_eos": True}
    assert (await tiny.json("/v1/chat/completions", chat))["usage"]["total_tokens"] == 512


async def test_usage_counts_each_prompt_once_and_comes_last_only_on_request(scripted):
    body = {"prompt": ["<story>", "ab<other>"], "n": 2}
    whole = await scripted.complete(**body)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(
        enumerate([STORY] * 2 + ["Bye"] * 2)
    )
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (6, 20)
    *chunks, last = await scripted.events("/v1/completions", {**body, "stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {chunk["id"] for chunk in chunks} == {last["id"]}
    assert all(event["choices"] and "usage" not in event for event in await scripted.events("/v1/completions", body))
    running = await scripted.events("/v1/completions", {**body, "stream_options": {"continuous_usage_stats": True}})
    counts = [event["usage"]["completion_tokens"] for event in running]
    assert counts == sorted(set(counts))
    assert counts[-1] == 20


async def test_ids_in_and_out_without_a_tokenizer(scripted_folder):
    prompt, output = [BOS, TOKENIZER.token_to_id("<story>")], [*script_ids("story"), EOS]
    async with serving(scripted_folder, skip_tokenizer_init=True) as client:
        reply = await client.json("/generate", {"input_ids": prompt})
        assert (reply["output_ids"], "text" in reply) == (output, False)
        assert (await client.complete(prompt=prompt))["choices"][0]["token_ids"] == output
        assert (await client.engine.generate(prompt)).token_ids == output
        for path, body in (
            ("/generate", {"text": "Hi"}),
            ("/generate", {"input_ids": prompt, "sampling_params": {"stop": "a"}}),
            ("/v1/completions", {"prompt": prompt, "regex": "a"}),
            ("/v1/chat/completions", {"messages": USER}),
            ("/tokenize", {"prompt": "Hi"}),
        ):
            assert "--skip-tokenizer-init" in await client.refusal(path, body)


async def test_flags_that_change_replies(scripted_folder, caplog, monkeypatch):
    monkeypatch.setattr("aserve.actors.scheduler._LOG_SECONDS", 0)
    caplog.set_level(logging.INFO, "aserve")
    settings = {
        "stream_output": True,
        "stream_interval": 5,
        "allow_auto_truncate": True,
        "context_length": 64,
        "log_requests": True,
        "chat_template": "{{ messages[-1].content }}<other>",
    }
    async with serving(scripted_folder, **settings) as client:
        events = await client.events("/generate", {"text": "a\nforged<story>", "rid": "r\n"})
        assert "".join(event["text"] for event in events) == STORY
        assert all(len(event["output_ids"]) >= 5 for event in events[1:-1])
        assert "Request 'r\\n' ends: stop, 8 tokens" in caplog.text
        assert "'a\\nforged<story>'" in caplog.text
        assert await client.text(prompt="a" * 100, echo=True, max_tokens=0) == ("a" * 63, "length")
        for length, kept in ((60, 60), (100, 63)):
            usage = (await client.complete(prompt=[5] * length, ignore_eos=True))["usage"]
            assert (usage["prompt_tokens"], usage["total_tokens"]) == (kept, 64)
        reply = await client.json("/v1/chat/completions", {"messages": USER})
        assert reply["choices"][0]["message"]["content"] == "Bye"

        async def has_logged_rates():
            return "tokens/s" in caplog.text

        await eventually(has_logged_rates)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "neither"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"tool_call_parser": "novel"}, "--tool-call-parser"),
    ],
)
async def test_wrong_text_settings_stop_the_start(scripted_folder, settings, cause):
    with pytest.raises(aserve.StartError, match=cause):
        async with serving(scripted_folder, **settings):
            pass


async def test_raw_prompts_get_one_bos_and_so_do_chats(scripted):
    fields = {"max_tokens": 1, "return_token_ids": True}
    raw = await scripted.complete(prompt="Hi", **fields)
    chat = await scripted.json("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **fields})
    for reply in (raw, chat):
        ids = reply["choices"][0]["prompt_token_ids"]
        assert (ids[0], ids.count(BOS)) == (BOS, 1)
