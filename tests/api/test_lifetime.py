"""Health, supervision and embedding, under aiohttp's default runner settings."""

import asyncio
import gc
import logging
import signal
import sys
import threading
import time

import pytest
from aiohttp import ClientSession, HttpVersion10, HttpVersion11, web

import aserve
from aserve.engine.runner import ModelRunner
from aserve.tokenization.tokenizer import Tokenizer
from tests.api.gate import Gate
from tests.api.models import STORY, TOKENIZER
from tests.api.serving import ENDLESS, Client, eventually, hosting, parse_events, serving, small


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("aserve")}


async def until_ended(threads):
    async def have_ended():
        return not any(thread.is_alive() for thread in threads)

    await eventually(have_ended)


async def test_health_and_streams_go_on_while_a_long_prompt_is_tokenized(scripted, monkeypatch):
    gate = Gate(monkeypatch, Tokenizer, "encode")
    request = asyncio.create_task(scripted.complete(prompt="a" * 1000 + "<story>"))
    await gate.reached()
    assert await scripted.status("/health") == 200
    assert await scripted.text(prompt=TOKENIZER.encode("<story>").ids) == (STORY, "stop")
    gate.open()
    assert (await request)["choices"][0]["text"] == STORY


async def test_chats_go_on_while_many_huge_texts_are_tokenized_whole(scripted, monkeypatch):
    gate = Gate(monkeypatch, Tokenizer, "encode", when=lambda tokenizer, text, *rest: len(text) > 1000)
    counts = asyncio.gather(*(scripted.json("/tokenize", {"prompt": "a" * 70_000}) for _ in range(8)))
    await gate.reached()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"cue": "story"}, "top_k": 1}
    for _ in range(3):  # By the last, all the texts have arrived.
        reply = await asyncio.wait_for(scripted.json("/v1/chat/completions", chat), 60)
        assert reply["choices"][0]["message"]["content"] == STORY
    gate.open()
    assert [reply["count"] for reply in await counts] == [70_001] * 8


async def test_a_prefill_of_many_steps_stays_healthy_without_a_token(tiny, monkeypatch):
    launch = ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda *arguments: time.sleep(0.2) or launch(*arguments))
    monkeypatch.setattr("aserve.actors.service._CPU_STALL_SECONDS", 2.5)  # Less than the 16 chunks take together.
    request = asyncio.create_task(tiny.complete(prompt=[77] * 511, max_tokens=1))
    while not request.done():
        assert await tiny.status("/health") == 200
        await asyncio.wait([request], timeout=0.05)
    assert (await request)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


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
