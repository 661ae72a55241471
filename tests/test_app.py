"""The application inside a host, under aiohttp's default runner settings."""

import asyncio
import gc
import logging
import signal
import sys

import pytest
from aiohttp import ClientSession, HttpVersion10, HttpVersion11, web

import aserve
from tests.api.models import STORY
from tests.api.serving import (
    ENDLESS,
    Client,
    eventually,
    hosting,
    own_threads,
    parse_events,
    serving,
    small,
    until_ended,
)

pytest_plugins = ["tests.api.fixtures"]


async def test_streams_that_the_host_compresses_or_cannot_chunk(scripted_folder):
    async def compress(request, response):
        if "gzip" in request.query:
            response.headers["Content-Encoding"] = "gzip"
            request.writer.enable_compression("gzip")

    host = web.Application()
    host.on_response_prepare.append(compress)
    host.add_subapp("/llm", aserve.create_app(scripted_folder, **small({})))
    body = {**ENDLESS, "prompt": "<story>", "max_tokens": 100, "stream": True}
    async with hosting(host) as address:
        for version, query in ((HttpVersion11, "?gzip"), (HttpVersion10, "")):
            async with ClientSession(version=version) as session:
                reply = await session.post(f"{address}/llm/v1/completions{query}", json=body)
                assert "".join(event["choices"][0]["text"] for event in parse_events(await reply.text())) == STORY


async def test_a_body_above_the_hosts_limit_is_accepted(scripted):
    assert (await scripted.complete(prompt="<story>", user="x" * 3 * 2**20))["choices"][0]["text"] == STORY


def process_state():
    handlers = [*logging.getLogger().handlers], logging.getLogger("aserve").level
    policy = type(asyncio.get_event_loop_policy())
    return sys.getswitchinterval(), gc.get_freeze_count(), signal.getsignal(signal.SIGTERM), policy, handlers


async def test_two_models_share_a_host_and_leave_the_process_as_it_was(scripted_folder, random_folder, oracle):
    async def hello(request):
        return web.Response(text="Hello")

    @web.middleware
    async def read_bodies_first(request, handler):
        await request.read()
        return await handler(request)

    threads, state = own_threads(), process_state()
    host = web.Application(middlewares=[read_bodies_first])
    host.router.add_get("/hello", hello)
    host.add_subapp("/a", aserve.create_app(model=scripted_folder, **small({})))
    host.add_subapp("/b", aserve.create_app(model_path=random_folder, **small({"api_key": "key"})))
    async with hosting(host) as address, Client(f"{address}/a") as first, Client(f"{address}/b") as second:
        second.session.headers["Authorization"] = "Bearer key"
        story, noise = await asyncio.gather(first.text(prompt="<story>" * 50), second.complete(prompt="<story>"))
        assert story[0] == STORY != noise["choices"][0]["text"]
        assert [(await client.metrics())["sglang:num_requests_total"] for client in (first, second)] == [2, 1]
        async with first.session.get(f"{address}/hello") as reply:
            assert await reply.text() == "Hello"
        started = own_threads() - threads
        assert process_state() == state
    assert sum(thread.name == "aserve-engine" for thread in started) == 2
    assert not any(thread.is_alive() for thread in started if thread.name == "aserve-engine")
    await until_ended(started)


async def test_a_mounted_model_that_cannot_start_closes_those_of_its_host_and_no_others(scripted_folder, tmp_path):
    async with serving(scripted_folder) as bystander:
        threads = own_threads()
        first, inner, host = aserve.create_app(scripted_folder, **small({})), web.Application(), web.Application()
        inner.add_subapp("/a", first)
        host.add_subapp("/inner", inner)
        host.add_subapp("/b", aserve.create_app(tmp_path, **small({})))
        runner = web.AppRunner(host)
        with pytest.raises(aserve.StartError, match=r"config\.json"):
            await runner.setup()
        await runner.cleanup()
        assert "aserve-engine" not in {thread.name for thread in own_threads() - threads}
        with pytest.raises(aserve.EngineError, match="shut down"):
            await first[aserve.ENGINE_KEY].generate("Hi")
        assert await bystander.text(prompt="<story>") == (STORY, "stop")


async def test_an_idle_server_leaves_no_timer_running(scripted_folder):
    loop = asyncio.get_running_loop()

    async def has_no_timers():
        callbacks = [timer._callback for timer in loop._scheduled if not timer.cancelled()]
        return not any(getattr(callback, "__module__", "").startswith("aserve") for callback in callbacks)

    async with serving(scripted_folder) as client:
        stream = await client.open_stream()
        assert not await has_no_timers()
        stream.close()
        await eventually(has_no_timers)
