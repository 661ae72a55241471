"""Clients that leave, abort or stop reading, under aiohttp's default runner settings."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import subprocess
import time
from urllib.parse import urlsplit

import orjson
import pytest
from aiohttp import web

import aserve
from aserve.api.grammar import GrammarCompiler
from aserve.engine.runner import ModelRunner
from tests.api.gate import Gate
from tests.api.models import STORY
from tests.api.serving import ENDLESS, Client, eventually, hosting, parse_events, serving, serving_in_thread, small

ABORTED = "sglang:num_aborted_requests_total"
POOL = 8192
LONG_TEXT = {"prompt": "a" * 500_000}


@pytest.fixture(scope="module")
def strict_url(scripted_folder):
    with serving_in_thread(scripted_folder, max_total_tokens=POOL, slow_client_timeout=0.2) as url:
        yield url


@pytest.fixture
async def strict(strict_url):
    """A client of a server with a small pool and little patience."""
    async with Client(strict_url) as client:
        yield client
        await client.until_load(0)


@contextlib.asynccontextmanager
async def aborting(client, count):
    """Exactly so many samples are aborted within the block, or soon after it."""
    expected = (await client.metrics())[ABORTED] + count
    yield

    async def are_aborted():
        return (await client.metrics())[ABORTED] >= expected

    await eventually(are_aborted)
    await client.until_load(0)
    assert (await client.metrics())[ABORTED] == expected


@contextlib.contextmanager
def never_reading(client, path, body):
    """A socket that has sent a request, and whose buffers are too small for the reply."""
    address, data = urlsplit(client.url), orjson.dumps(body)
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)  # The sender's buffer goes by this.
        stalled.connect((address.hostname, address.port))
        head = f"POST {address.path}{path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        stalled.sendall(head.encode() + data)
        yield stalled


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_ends_all_its_samples(scripted, stream):
    async with aborting(scripted, 3):
        request = asyncio.create_task(scripted.send("/v1/completions", {**ENDLESS, "n": 3, "stream": stream}))
        await scripted.until_load(3)
        request.cancel()


async def test_a_client_that_leaves_while_its_grammar_compiles(scripted, monkeypatch):
    gate = Gate(monkeypatch, GrammarCompiler, "compile")
    async with aborting(scripted, 1):
        request = asyncio.create_task(scripted.send("/v1/completions", {**ENDLESS, "regex": "a{50000}"}))
        await gate.reached()
        request.cancel()
        assert await scripted.text(prompt="<story>") == (STORY, "stop")
        gate.open()


async def test_a_burst_of_new_grammars_may_outlast_the_time_for_one(scripted_folder, monkeypatch):
    compile_now = GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *arguments: time.sleep(0.25) or compile_now(*arguments))
    async with serving(scripted_folder, grammar_timeout=2) as client:
        words = [f"w{number}" for number in range(48)]
        replies = await asyncio.gather(*(client.text(prompt="<story>", regex=word) for word in words))
    assert replies == [(word, "stop") for word in words]


async def test_a_grammar_that_takes_too_long_fails_alone(scripted_folder, monkeypatch):
    gate = Gate(monkeypatch, GrammarCompiler, "compile", lambda compiler, spec: spec.text == "slow")
    async with serving(scripted_folder, grammar_timeout=1.5) as client:
        refusal = asyncio.create_task(client.refusal("/v1/completions", {"prompt": "<story>", "regex": "slow"}))
        await gate.reached()
        assert await client.text(prompt="<story>", regex="quick") == ("quick", "stop")
        assert "--grammar-timeout" in await refusal
        slow = {"prompt": "<story>", "regex": "slow"}
        await asyncio.gather(*(client.refusal("/v1/completions", slow) for _ in range(3)))  # Now no thread is free.
        assert "try again" in await client.refusal("/v1/completions", {**slow, "regex": "new"}, status=503)
        assert await client.text(prompt="<story>", regex="quick") == ("quick", "stop")
        gate.open()
        assert await client.text(prompt="<story>", regex="slow") == ("slow", "stop")


async def test_a_body_that_stops_coming_gets_408(strict):
    address = urlsplit(strict.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer):
        writer.write(f"POST {address.path}/generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n[".encode())
        assert await strict.text(prompt="<story>") == (STORY, "stop")
        assert (await reader.readuntil(b"--slow-client-timeout")).startswith(b"HTTP/1.1 408")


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
        await strict.until_load(0, waiting=2)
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
    assert (await victim)["stop_reason"] == "abort"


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


async def test_a_client_that_stops_reading_a_stream_is_cut_and_harms_nobody(strict):
    body = {**ENDLESS, "max_tokens": 900, "stream": True, "n": 8, "logprobs": 200}
    async with aborting(strict, 8):
        with never_reading(strict, "/v1/completions", body):
            await strict.until_load(8)
            assert await strict.text(prompt="<story>") == (STORY, "stop")
            await strict.until_load(0)


async def until_cut(stalled):
    async def is_cut():
        try:
            stalled.send(b"\r\n")  # Only an answer to this gets past the full buffers.
        except ConnectionError:
            return True

    await eventually(is_cut)


async def test_a_client_that_does_not_read_a_whole_reply_is_cut(strict):
    with never_reading(strict, "/tokenize", LONG_TEXT) as stalled:
        await until_cut(stalled)
    assert (await strict.json("/tokenize", LONG_TEXT))["count"] == 500_001


async def test_it_is_cut_even_if_the_host_delays_the_reply(scripted_folder):
    @web.middleware
    async def dawdle(request, handler):
        response = await handler(request)
        await asyncio.sleep(0.3)
        return response

    host = web.Application(middlewares=[dawdle])
    host.add_subapp("/llm", aserve.create_app(scripted_folder, **small({"slow_client_timeout": 0.2})))
    async with hosting(host) as address, Client(f"{address}/llm") as client:
        with never_reading(client, "/tokenize", LONG_TEXT) as stalled:
            await until_cut(stalled)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_leaving_is_noticed_in_a_host_that_serves_tls(scripted_folder, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    serving_tls, calling_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving_tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    calling_tls.load_verify_locations(tmp_path / "cert")
    async with hosting(aserve.create_app(scripted_folder, **small({})), serving_tls) as address:
        async with Client(address, calling_tls) as earlier:  # Its connection is closed while it is still watched.
            await earlier.json("/tokenize", {"prompt": "a" * 10_000})
        async with Client(address, calling_tls) as client, aborting(client, 1):
            request = asyncio.create_task(client.send("/v1/completions", ENDLESS))
            await client.until_load(1)
            request.cancel()
