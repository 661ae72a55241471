"""`aserve serve` as a process: starting, signals, draining and exit statuses."""

import asyncio
import contextlib
import signal
import socket

import pytest

from tests.api.models import SCRIPTS, STORY, script_ids
from tests.api.serving import ENDLESS, Client, eventually, parse_events
from tests.command import ROOT, address_of, process


async def test_the_command_is_unready_then_serves_then_drains(scripted_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = ["-m", "aserve", "--model", scripted_folder, "--device", "cpu", "--port", port]
        async with process(*command) as child:
            assert (await child.stdout.read()).decode().splitlines() == [
                f"aserve: Cannot listen on 127.0.0.1:{port}: Address already in use."
            ]
            assert await child.wait() == 1

    async def is_starting():
        with contextlib.suppress(OSError):
            return "starting" in await client.refusal("/ready", status=503)

    async def is_draining():
        return await client.status("/health") == 503

    async with process(*command, "--max-total-tokens", 2**16) as child, Client(f"http://127.0.0.1:{port}") as client:
        await eventually(is_starting)
        assert await address_of(child) == client.url
        async with process(ROOT / "examples/stream_client.py", "Hi", "--url", client.url) as example:
            assert await example.wait() == 0
        assert await client.text(prompt="<story>") == (STORY, "stop")
        short, endless = await client.open_stream({**ENDLESS, "max_tokens": 100}), await client.open_stream()
        child.send_signal(signal.SIGTERM)
        await eventually(is_draining)
        assert "shutting down" in await client.refusal("/generate", {"text": "Hi"}, status=503)
        assert parse_events(await short.text())[-1]["choices"][0]["finish_reason"] == "length"
        child.send_signal(signal.SIGINT)
        assert "error" in parse_events(await endless.text())[-1]
        assert b"Traceback" not in await child.stdout.read()
        assert await child.wait() == 0


def command_after(setup, folder, *flags):
    """The command, in a process that first runs some Python."""
    script = f"import resource, sys, time, aserve.cli; {setup}; sys.exit(aserve.cli.main())"
    return process("-c", script, "serve", folder, "--device", "cpu", "--port", 0, "--max-total-tokens", 4096, *flags)


def hanging(name):
    hang = "lambda *arguments: (print('hangs', flush=True), time.sleep(600))"
    return f"import aserve.engine.thread; aserve.engine.{name} = {hang}"


async def test_the_command_takes_more_connections_than_the_shell_allows_files(scripted_folder):
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))"
    async with command_after(limit, scripted_folder) as child, Client(await address_of(child)) as client:
        streams = asyncio.gather(*(client.complete(prompt="<story>") for _ in range(128)))
        assert {reply["choices"][0]["text"] for reply in await asyncio.wait_for(streams, 60)} == {STORY}


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        (hanging("loop.StepLoop._collect"), ["--watchdog-timeout", 0.2], "frozen"),
        ("import aserve.engine.loop as loop; loop.StepLoop._collect = lambda *arguments: 1 / 0", [], "by zero"),
    ],
    ids=["frozen", "dead"],
)
async def test_the_command_exits_non_zero_when_the_engine_fails(scripted_folder, fault, flags, cause):
    async with command_after(fault, scripted_folder, *flags) as child:
        async with Client(await address_of(child)) as client:
            assert cause in await client.refusal("/generate", {"text": "Hi"}, status=503)
        assert await child.wait() == 1


async def test_a_drain_delivers_slowly_read_replies_and_reports_an_engine_that_died(scripted_folder):
    setup = (
        "import aserve.cli.serve as serve, aserve.engine.loop as loop; serve._LAST_WRITES_SECONDS = 0.05; "
        "loop.StepLoop._finish = lambda *arguments: 1 / 0"
    )
    async with command_after(setup, scripted_folder) as child, Client(await address_of(child)) as client:
        large = await client.session.post(f"{client.url}/detokenize", json={"tokens": script_ids("calls") * 200_000})
        stream = await client.open_stream({**ENDLESS, "max_tokens": 4000})
        child.terminate()
        await child.stdout.readuntil(b"Finishing the live requests")
        stream.close()  # Aborting it runs into the fault.
        await child.stdout.readuntil(b"The engine has stopped")
        await asyncio.sleep(1)
        assert (await large.json())["text"] == "".join(SCRIPTS["calls"]) * 200_000
        assert await child.wait() == 1


async def test_a_drain_waits_for_a_live_handler_but_not_for_abandoned_work(scripted_folder):
    setup = (
        "import aserve.cli.serve as serve; serve._LAST_WRITES_SECONDS = 0.05; "
        "import aserve.api.grammar as grammar; grammar.GrammarCompiler._compile = lambda *arguments: time.sleep(600); "
        "import aserve.actors.frontend as frontend; "
        "frontend.detokenize = lambda *arguments: (print('works', flush=True), time.sleep(1))"
    )
    flags = ["--grammar-timeout", 0.5]
    async with command_after(setup, scripted_folder, *flags) as child, Client(await address_of(child)) as client:
        assert "--grammar-timeout" in await client.refusal("/v1/completions", {"prompt": "a", "regex": "a"})
        slow = asyncio.create_task(client.status("/detokenize", {}))
        await child.stdout.readuntil(b"works")
        child.terminate()
        assert await slow == 200
        assert await asyncio.wait_for(child.wait(), 60) == 0


async def test_a_signal_ends_a_start_that_hangs(scripted_folder):
    async with command_after(hanging("runner.ModelRunner.__init__"), scripted_folder) as child:
        await child.stdout.readuntil(b"hangs")
        child.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(child.wait(), 60) == 0


async def test_a_signal_ends_a_step_that_hangs(scripted_folder):
    setup = hanging("loop.StepLoop._collect") + "; import aserve.cli.serve as serve; serve._LAST_STEP_SECONDS = 0.1"
    async with command_after(setup, scripted_folder, "--shutdown-timeout", 0) as child:
        async with Client(await address_of(child)) as client:
            refusal = asyncio.create_task(client.refusal("/generate", {"text": "Hi"}, status=503))
            await child.stdout.readuntil(b"hangs")
            child.terminate()
            assert "shut down" in await refusal
        assert await asyncio.wait_for(child.wait(), 60) == 0
