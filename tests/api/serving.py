"""Hosts for the application under test, and a small client."""

import asyncio
import contextlib
import json
import threading

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

import aserve

ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True, "temperature": 0}
"""A request to the scripted model that outlasts any test."""

ABORTED = "sglang:num_aborted_requests_total"
POOL = 8192
"""The tokens in the KV pool of the `strict` server."""


@contextlib.asynccontextmanager
async def hosting(host, tls=None, port=0):
    """Serve an application with aiohttp's default runner settings, and give its address."""
    runner = web.AppRunner(host)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def serving(folder, **settings):
    """A client of a model that is mounted under a prefix."""
    app, host = aserve.create_app(folder, **small(settings)), web.Application()
    host.add_subapp("/llm", app)
    async with hosting(host, port=settings.get("port", 0)) as address, Client(f"{address}/llm") as client:
        client.engine = app[aserve.ENGINE_KEY]
        yield client


@contextlib.contextmanager
def serving_in_thread(folder, **settings):
    """The address of a server that outlives the event loops of single tests."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = serving(folder, **settings)
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result().url
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def small(settings):
    return {"device": "cpu", "dtype": "float32", "max_total_tokens": 2**17, "shutdown_timeout": 0, **settings}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def parse_events(body):
    *events, done, rest = body.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


class Client:
    def __init__(self, url, tls=True):
        self.url = url
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.session.close()

    async def send(self, path, body=None, **arguments):
        """The status and text of the reply."""
        method = arguments.pop("method", "GET" if body is None and "data" not in arguments else "POST")
        async with self.session.request(method, self.url + path, json=body, **arguments) as reply:
            return reply.status, await reply.text()

    async def status(self, path, body=None, **arguments):
        return (await self.send(path, body, **arguments))[0]

    async def json(self, path, body=None):
        status, text = await self.send(path, body)
        assert status == 200, text
        return strict_json(text)

    async def events(self, path, body):
        status, text = await self.send(path, {**body, "stream": True})
        assert status == 200, text
        return parse_events(text)

    async def refusal(self, path, body=None, status=400, **arguments):
        got, text = await self.send(path, body, **arguments)
        assert got == status, text
        return strict_json(text)["error"]["message"]

    async def complete(self, **body):
        return await self.json("/v1/completions", {"temperature": 0, **body})

    async def text(self, **body):
        """A completion's text and finish reason, once they have proved the same streamed and whole."""
        body = {"temperature": 0, "max_tokens": 32, **body}
        (whole,) = (await self.complete(**body))["choices"]
        chunks = [event["choices"][0] for event in await self.events("/v1/completions", body)]
        assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
        assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
        return whole["text"], whole["finish_reason"]

    async def open_stream(self, body=ENDLESS, path="/v1/completions"):
        """A reply whose first event has arrived."""
        reply = await self.session.post(self.url + path, json={**body, "stream": True})
        assert reply.status == 200
        await reply.content.readuntil(b"\n\n")
        return reply

    async def metrics(self):
        families = text_string_to_metric_families((await self.send("/metrics"))[1])
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def until_load(self, running, waiting=0):
        async def reached():
            (load,) = (await self.json("/v1/loads"))["loads"]
            holds_tokens = load["num_used_tokens"] > 0
            return (load["num_running_reqs"], load["num_waiting_reqs"], holds_tokens) == (running, waiting, running > 0)

        await eventually(reached)

    async def until_memory_is_free(self):
        async def is_free():
            return (await self.metrics())["aserve:request_memory_bytes"] == 0

        await eventually(is_free)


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


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("aserve")}


async def until_ended(threads):
    async def have_ended():
        return not any(thread.is_alive() for thread in threads)

    await eventually(have_ended)
