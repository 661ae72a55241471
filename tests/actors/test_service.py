"""Health, supervision and shutdown."""

import asyncio
import sys
import time

import pytest
from aiohttp import web

import aserve
from aserve.engine.runner import ModelRunner
from tests.api.gate import Gate
from tests.api.models import STORY
from tests.api.serving import (
    ENDLESS,
    Client,
    hosting,
    own_threads,
    parse_events,
    serving,
    small,
    until_ended,
)


async def test_a_prefill_of_many_steps_stays_healthy_without_a_token(tiny, monkeypatch):
    launch = ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda *arguments: time.sleep(0.2) or launch(*arguments))
    monkeypatch.setattr("aserve.actors.service._CPU_STALL_SECONDS", 2.5)  # Less than the 16 chunks take together.
    request = asyncio.create_task(tiny.complete(prompt=[77] * 511, max_tokens=1))
    while not request.done():
        assert await tiny.status("/health") == 200
        await asyncio.wait([request], timeout=0.05)
    assert (await request)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("fault", ["dead", "panicked", "frozen"])
async def test_a_failed_engine_fails_its_requests_and_tells_the_host(scripted_folder, monkeypatch, fault):
    before = own_threads()
    async with serving(scripted_folder, watchdog_timeout=2) as client:
        stream = await client.open_stream()
        whole = asyncio.create_task(client.refusal("/v1/completions", ENDLESS, status=503))
        await client.until_load(2)
        gate = Gate(monkeypatch, ModelRunner, "launch")
        cause, launch = {
            "dead": ("division by zero", lambda *arguments: 1 / 0),
            "panicked": ("SystemExit", lambda *arguments: sys.exit()),  # Like a Rust panic, it is no Exception.
            "frozen": ("frozen", ModelRunner.launch),
        }[fault]
        monkeypatch.setattr(ModelRunner, "launch", launch)
        with pytest.raises(aserve.EngineError, match=cause):
            await client.engine.wait_closed()
        assert cause in await whole
        assert cause in parse_events(await stream.text())[-1]["error"]["message"]
        assert cause in await client.refusal("/health", status=503)
        assert cause in await client.refusal("/generate", {"text": "Hi"}, status=503)
    gate.open()
    await until_ended(own_threads() - before)


async def test_a_long_step_is_unhealthy_until_it_ends(scripted, monkeypatch):
    monkeypatch.setattr("aserve.actors.service._CPU_STALL_SECONDS", 0.2)
    gate = Gate(monkeypatch, ModelRunner, "launch")
    reply = asyncio.create_task(scripted.text(prompt="<story>"))
    await gate.reached()
    await asyncio.sleep(0.3)
    assert "in one step" in await scripted.refusal("/health", status=503)
    gate.open()
    assert await reply == (STORY, "stop")
    monkeypatch.undo()
    assert await scripted.status("/health") == 200


async def test_shutdown_lets_requests_finish_until_the_deadline(scripted_folder):
    host = web.Application()
    host.add_subapp("/llm", aserve.create_app(scripted_folder, **small({"shutdown_timeout": 3})))
    async with Client("") as client:
        async with hosting(host) as address:
            client.url = f"{address}/llm"
            short = await client.open_stream({**ENDLESS, "max_tokens": 40})
            endless = await client.open_stream()
            texts = asyncio.gather(short.text(), endless.text())
        finished, cut = (parse_events(text)[-1] for text in await texts)
    assert finished["choices"][0]["finish_reason"] == "length"
    assert "shut down" in cut["error"]["message"]
