"""Clients that stop sending or reading, under aiohttp's default runner settings."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import orjson
import pytest
from aiohttp import web

import aserve
from tests.api.models import STORY
from tests.api.serving import (
    ENDLESS,
    Client,
    aborting,
    eventually,
    hosting,
    small,
)

LONG_TEXT = {"prompt": "a" * 500_000}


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


async def test_a_body_that_stops_coming_gets_408(strict):
    address = urlsplit(strict.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer):
        writer.write(f"POST {address.path}/generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n[".encode())
        assert await strict.text(prompt="<story>") == (STORY, "stop")
        assert (await reader.readuntil(b"--slow-client-timeout")).startswith(b"HTTP/1.1 408")


async def test_a_body_that_only_drips_gets_408(strict):
    async def drip():
        for _ in range(300):
            yield b" "
            await asyncio.sleep(0.1)

    assert "fell behind" in await strict.refusal("/generate", data=drip(), status=408)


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
