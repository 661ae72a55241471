"""The command's own socket: connections that send no request, and the limit on open files."""

import asyncio
import json
from urllib.parse import urlsplit

from tests.api.serving import ENDLESS, Client
from tests.command import address_of, process

FILES = 256
HALF_A_HEAD = b"POST /generate HTTP/1.1\r\nHost: x\r\n"
HALF_A_BODY = HALF_A_HEAD + b"Content-Length: 9\r\n\r\n{"


async def test_silent_connections_are_closed_and_cannot_use_up_the_files(scripted_folder):
    script = (
        f"import resource as r, sys, aserve.cli; r.setrlimit(r.RLIMIT_NOFILE, ({FILES}, {FILES})); aserve.cli.main()"
    )
    flags = "--device cpu --port 0 --slow-client-timeout 3 --log-requests --log-requests-format json".split()  # noqa: SIM905
    async with process("-c", script, scripted_folder, *flags) as child, Client(await address_of(child)) as client:
        address, log = urlsplit(client.url), asyncio.create_task(child.stdout.read())

        async def connect(data):
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.write(data)
            return reader, writer

        stream = await client.open_stream({**ENDLESS, "rid": "busy"})
        reading = asyncio.create_task(stream.read())
        flood = [await connect(data) for _ in range(FILES // 2) for data in (b"", HALF_A_HEAD, HALF_A_BODY)]
        async with Client(client.url) as probe:
            assert await probe.status("/health") == 200

        silent, half_sent, garbled = await connect(b""), await connect(HALF_A_HEAD), await connect(b"GET / x\r\n\r\n")
        reused = await connect(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        await reused[0].readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.1)
        reused[1].write(HALF_A_HEAD)
        async with asyncio.timeout(60):
            assert [await reader.read() for reader, _ in (silent, half_sent, reused)] == [b""] * 3
            assert b" 400 " in await garbled[0].read()
        assert not reading.done()
        await client.send("/abort_request", {"rid": "busy"})
        assert (await reading).endswith(b"data: [DONE]\n\n")
        for _, writer in (*flood, silent, half_sent, garbled, reused):
            writer.close()
        child.terminate()
        lines = (await log).decode().splitlines()

    assert any("near the limit on open files" in line for line in lines)
    assert not any("Traceback" in line for line in lines)
    assert {json.loads(line).get("status") for line in lines if line.startswith("{")} == {None, 400, 408}
