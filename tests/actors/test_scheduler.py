"""Admission and aborts, wherever a request is when its client leaves."""

import asyncio

import pytest

from aserve.api.grammar import GrammarCompiler
from aserve.engine.runner import ModelRunner
from tests.api.gate import Gate
from tests.api.models import STORY
from tests.api.serving import (
    ENDLESS,
    POOL,
    aborting,
    parse_events,
    serving,
)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_ends_all_its_samples(scripted, stream):
    async with aborting(scripted, 3):
        request = asyncio.create_task(scripted.send("/v1/completions", {**ENDLESS, "n": 3, "stream": stream}))
        await scripted.until_load(3)
        request.cancel()


async def test_a_client_that_leaves_while_its_grammar_compiles(scripted, monkeypatch):
    gate = Gate(monkeypatch, GrammarCompiler, "compile")
    async with aborting(scripted, 0):  # It never reaches the engine.
        request = asyncio.create_task(scripted.send("/v1/completions", {**ENDLESS, "regex": "a{50000}"}))
        await gate.reached()
        request.cancel()
        assert await scripted.text(prompt="<story>") == (STORY, "stop")
        await scripted.until_memory_is_free()
        gate.open()


async def test_a_client_that_leaves_between_the_chunks_of_its_prompt(scripted):
    served = (await scripted.metrics())["sglang:prompt_tokens_total"]
    async with aborting(scripted, 1):
        request = asyncio.create_task(scripted.complete(prompt=[78] * 60_000))
        await scripted.until_load(1)
        request.cancel()
    assert (await scripted.metrics())["sglang:prompt_tokens_total"] == served


async def test_a_client_that_leaves_while_it_is_retracted(strict, monkeypatch):
    gate = Gate(monkeypatch, ModelRunner, "launch")  # So that the older one has not grown when the younger arrives.
    async with aborting(strict, 2):
        older = asyncio.create_task(strict.open_stream({**ENDLESS, "max_tokens": POOL - 8}))
        await gate.reached()
        younger = asyncio.create_task(strict.open_stream({**ENDLESS, "prompt": [79] * (POOL - 192), "max_tokens": 192}))
        await strict.until_load(1, waiting=1)
        gate.open()
        decoding = await younger
        await strict.until_load(1, waiting=1)
        decoding.close()
        await strict.until_load(1)
        (await older).close()


async def test_abort_request_returns_the_partial_output(scripted):
    parameters = {"max_new_tokens": 60_000, "ignore_eos": True, "temperature": 0}
    body = {"text": "<story>", "sampling_params": parameters, "rid": "job-1"}
    victim = asyncio.create_task(scripted.json("/generate", body))
    bystander = await scripted.open_stream()
    await scripted.until_load(2)
    assert await scripted.send("/abort_request", {"rid": "unknown"}) == (200, "")
    assert await scripted.send("/abort_request", {"rid": "job"}) == (200, "")
    reply = await victim
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert STORY.startswith(reply["text"])
    await scripted.until_load(1)
    assert "rid" in await scripted.refusal("/abort_request", {"rid": ""})
    await scripted.send("/abort_request", {"abort_all": True})
    assert parse_events(await bystander.text())[-1]["choices"][0]["finish_reason"] == "abort"


async def test_an_aborted_message_does_not_look_complete(scripted):
    body = {**ENDLESS, "model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    victim = asyncio.create_task(scripted.json("/v1/messages", body))
    await scripted.until_load(1)
    await scripted.send("/abort_request", {"abort_all": True})
    assert (await victim)["stop_reason"] == "max_tokens"


async def test_aborts_that_race_with_completion_and_reuse_the_rid(scripted):
    for _ in range(20):
        body = {"text": "<other>", "rid": "again"}
        reply, _ = await asyncio.gather(scripted.json("/generate", body), scripted.send("/abort_request", body))
        assert "Bye".startswith(reply["text"])
    assert (await scripted.json("/generate", body))["text"] == "Bye"


async def test_a_full_queue_is_healthy_and_a_client_may_leave_it(scripted_folder):
    async with serving(scripted_folder, max_running_requests=1, max_queued_requests=1) as client:
        running = await client.open_stream()
        queued = asyncio.create_task(client.send("/v1/completions", {**ENDLESS, "stream": True}))
        await client.until_load(1, waiting=1)
        assert "queue is full" in await client.refusal("/v1/completions", {**ENDLESS, "stream": True}, status=503)
        assert "at most 2 can run or wait" in await client.refusal("/v1/completions", {**ENDLESS, "n": 3})
        assert await client.status("/health") == 200
        queued.cancel()
        await client.until_load(1)
        running.close()
        await client.until_load(0)
        assert await client.text(prompt="<story>") == (STORY, "stop")
