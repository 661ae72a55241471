"""The shapes of replies, the informational routes, and the flags that change them."""

import logging

import pytest

import aserve
from tests.api.models import BOS, EOS, STORY, TOKENIZER, script_ids
from tests.api.serving import ENDLESS, eventually, serving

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


async def test_flushing_forgets_cached_prefixes_unless_requests_run(scripted):
    async def cached():
        reply = await scripted.complete(prompt="a" * 40 + "<story>", stop="upon")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    await cached()
    assert await cached() == 32
    assert await scripted.send("/flush_cache") == (200, "Cache flushed.\n")
    assert await cached() == 0
    busy = await scripted.open_stream()
    assert await scripted.status("/flush_cache?timeout=0.05", {}) == 400
    busy.close()
    assert await scripted.status("/flush_cache?timeout=60", {}) == 200
    assert "timeout" in await scripted.refusal("/flush_cache?timeout=nan")


async def test_descriptions(tiny, random_folder):
    (card,) = (await tiny.json("/v1/models"))["data"]
    assert (card["id"], card["max_model_len"]) == ("org/tiny", 512)
    assert await tiny.json("/v1/models/org/tiny") == card
    assert "org/other" in await tiny.refusal("/v1/models/org/other", status=404)
    model = await tiny.json("/get_model_info")
    assert (model["model_path"], model["model_type"], model["tool_call_parser"]) == (
        str(random_folder),
        "llama",
        "qwen",
    )
    server = await tiny.json("/server_info")
    assert (server["version"], server["status"], server["chunked_prefill_size"]) == (aserve.__version__, "ready", 32)
    for path in ("/health", "/health_generate", "/ready"):
        assert await tiny.send(path) == (200, "")


async def test_tokenize_and_detokenize(tiny):
    ids = TOKENIZER.encode("Hé").ids
    assert await tiny.json("/tokenize", {"prompt": "Hé"}) == {"tokens": ids, "count": 4, "max_model_len": 512}
    batch = await tiny.json("/v1/tokenize", {"prompt": ["Hé", ""], "add_special_tokens": False})
    assert (batch["tokens"], batch["count"]) == ([ids[1:], []], [3, 0])
    assert await tiny.json("/detokenize", {"tokens": ids}) == {"text": "Hé"}
    assert await tiny.json("/v1/detokenize", {"tokens": [ids], "skip_special_tokens": False}) == {"text": ["<s>Hé"]}
    assert "tokens" in await tiny.refusal("/detokenize", {"tokens": [-1]})


async def test_metrics_count_what_was_served_and_fall_to_rest(scripted):
    before = await scripted.metrics()
    await scripted.complete(prompt="<story>", n=2)
    gained = {name: value - before[name] for name, value in (await scripted.metrics()).items()}
    expected = {
        "num_requests_total": 2,
        "num_aborted_requests_total": 0,
        "prompt_tokens_total": 4,
        "generation_tokens_total": 16,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 14,
        "e2e_request_latency_seconds_count": 2,
        "queue_time_seconds_count": 2,
    }
    assert {name: gained[f"sglang:{name}"] for name in expected} == expected

    async def is_working():
        metrics = await scripted.metrics()
        return metrics["sglang:gen_throughput"] > 0 and metrics["aserve:device_idle_ratio"] < 1

    async def is_resting():
        metrics = await scripted.metrics()
        return metrics["sglang:gen_throughput"] == 0 and metrics["aserve:device_idle_ratio"] == 1

    busy = await scripted.open_stream(ENDLESS)
    await eventually(is_working)
    busy.close()
    await eventually(is_resting)


async def test_keys_and_origins(scripted_folder):
    def bearer(key):
        return {"headers": {"Authorization": f"Bearer {key}"}}

    settings = {"api_key": "user-secret", "admin_api_key": "admin-secret", "allowed_origins": ["https://page.test"]}
    async with serving(scripted_folder, **settings) as client:
        for credentials in ({}, bearer("wrong"), bearer("é"), {"headers": {"Authorization": "user-secret"}}):
            status, text = await client.send("/generate", {"text": "Hi"}, **credentials)
            assert (status, '"error":"Unauthorized"' in text) == (401, True)
        assert await client.status("/v1/models", headers={"x-api-key": "user-secret"}) == 200
        status, text = await client.send("/server_info", **bearer("user-secret"))
        assert (status, "secret" in text) == (200, False)
        assert await client.status("/flush_cache", **bearer("user-secret")) == 401
        assert await client.status("/flush_cache", **bearer("admin-secret")) == 200
        assert [await client.status(path) for path in ("/health", "/ready", "/metrics")] == [200] * 3
        for origin, allowed in (("https://page.test", "https://page.test"), ("https://other.test", None)):
            async with client.session.options(f"{client.url}/generate", headers={"Origin": origin}) as reply:
                assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (204, allowed)


async def test_no_origin_is_allowed_by_default(tiny):
    async with tiny.session.get(f"{tiny.url}/v1/models", headers={"Origin": "https://page.test"}) as reply:
        assert "Access-Control-Allow-Origin" not in reply.headers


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
