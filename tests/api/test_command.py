"""Flags, configuration files, and the command as a process."""

import asyncio
import contextlib
import re
import signal
import socket
from dataclasses import fields

import pytest

import aserve
from aserve.cli import main
from aserve.cli.flags import make_parser, parse
from aserve.settings import Settings
from tests.api.models import SCRIPTS, STORY, script_ids
from tests.api.serving import ENDLESS, Client, eventually, parse_events
from tests.command import ROOT, address_of, process


def settings_of(line):
    return parse(make_parser("aserve", ""), line.split())[0]


@pytest.mark.parametrize(
    "line",
    [
        "--model m --context-length 99 --disable-cuda-graph",
        "m --max-model-len=99 --enforce-eager",
        "--enforce-eager m --max_model_len 99",
        "--model-path m --context-len 99 --disable-cuda-graph --dtype AUTO",
        "m --context-length 99 --disable-cuda-graph --tp 1 --dp-size 1 --kv-cache-dtype auto",
    ],
)
def test_spellings_agree(line):
    assert settings_of(line) == Settings(model="m", context_length=99, disable_cuda_graph=True)


def test_a_prefix_may_match_several_spellings_of_one_setting():
    assert settings_of("m --mem-frac 0.5 --trust") == settings_of("m --mem-fraction-static 0.5 --trust-remote-code")


@pytest.mark.parametrize("origins", ["https://a.test,*", "https://a.test *", '["https://a.test","*"]'])
def test_spellings_of_a_list(origins):
    assert settings_of(f"m --allowed-origins {origins}").allowed_origins == ("https://a.test", "*")


def test_flags_that_only_tune_speed_get_one_notice(caplog):
    assert settings_of("--enable-metrics m --schedule-policy lpm --attention-backend fa3") == Settings(model="m")
    (notice,) = caplog.messages
    assert "--attention-backend fa3, --enable-metrics, --schedule-policy" in notice


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "--model is required"),
        ("m --port http", "--port must be a whole number, not 'http'"),
        ("m --port 70000", "at most 65535"),
        ("m --mem-fraction-static nan", "a number"),
        ("m --dtype int4", "one of auto"),
        ("m --contxt-length 9", "did you mean --context-length"),
        ("m --max 9", "mbiguous"),
        ("m --model other", "belongs to no flag"),
        ("m --api-key=", "non-empty"),
        ("m --enable-lora", "LoRA"),
        ("m --dp 2", "data parallelism"),
        ("m --config absent.yaml", "cannot be read"),
        ("m --config ~nobody-here/a.yaml", "cannot be read"),
    ],
)
def test_a_wrong_command_line_gets_one_sentence(line, cause, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    assert main(["serve", *line.split()]) == 1
    (sentence,) = capsys.readouterr().err.splitlines()
    assert cause in sentence


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"port": 1.5}, "--port"),
        ({"port": True}, "--port"),
        ({"colour": 1}, "--colour"),
        ({"seed": 1, "random_seed": 2}, "twice"),
    ],
)
def test_keywords_follow_the_same_rules(settings, cause):
    with pytest.raises(aserve.StartError, match=cause):
        aserve.create_app("m", **settings)


def test_secrets_are_never_shown():
    assert "hunter2" not in repr(settings_of("m --api-key hunter2 --admin-api-key hunter2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "model-path: m\r\nport: 1\r\napi-key: 0123\r\nlog-requests: yes\r\nrevision:\r\nallowed-origins: [a, b]\r\n",
        '{\n\t"model": "m", "port": 1.0, "api_key": "0123", "log_requests": true, "allowed_origins": "a,b"}',
    ],
    ids=["yaml", "json"],
)
def test_config_files_are_read_and_flags_override_them(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    expected = Settings(model="m", port=2, api_key="0123", log_requests=True, allowed_origins=("a", "b"))
    assert settings_of(f"--port 2 --config {tmp_path / 'config'}") == expected


@pytest.mark.parametrize(("text", "cause"), [("port: 1\nport: 2", "twice"), ("- m", "must map"), ("a: [", "YAML")])
def test_wrong_config_files(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(aserve.StartError, match=cause):
        settings_of(f"m --config {tmp_path / 'config'}")


@pytest.mark.parametrize(
    "text",
    ["api-key:", "api-key: #s3cret", "api_key: ~", 'api-key: ""', "Admin-API-Key: null", '{"api_key": null}'],
)
def test_an_empty_key_in_a_config_file_is_refused(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(aserve.StartError, match=r"(?i)api.key.* (non-)?empty") as refusal:
        settings_of(f"m --config {tmp_path / 'config'}")
    assert "s3cret" not in str(refusal.value)


def test_every_flag_is_documented():
    documented = set(re.findall(r"`--([a-z0-9-]+)", (ROOT / "docs/flags.md").read_text()))
    assert {field.name.replace("_", "-") for field in fields(Settings)} <= documented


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
