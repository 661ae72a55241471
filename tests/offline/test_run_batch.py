"""`aserve run-batch`: results, bad lines, files as people save them, and resuming."""

import asyncio
import codecs
import json
import logging
import os
import signal
import sys
import threading

import pytest

from aserve.cli import main, run_batch
from aserve.observability import request_log
from aserve.offline import batch_output
from tests.api.models import STORY
from tests.api.serving import eventually
from tests.command import process

CUED = {"messages": [{"role": "user", "content": "Grüße\u2028"}], "chat_template_kwargs": {"cue": "story"}}


def request(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"temperature": 0, **body}}
    return json.dumps(line, ensure_ascii=False)


CLEAN = [request("a", prompt="<story>"), request("b", "/v1/chat/completions", **CUED), request("c", prompt="<other>")]


class Batch:
    """The command, run in this process on two files."""

    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["run-batch", model, "-i", self.input, "-o", self.output, "--device", "cpu"]
        self.arguments += ["--max-total-tokens", 2**17]

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")

    def run(self, *flags):
        return main([str(argument) for argument in (*self.arguments, *flags)])

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def outcomes(self):
        """What must be the same in every run."""
        replies = [(result["custom_id"], result["response"]["body"]) for result in self.results()]
        return [(custom_id, body["choices"], body["usage"]["prompt_tokens"]) for custom_id, body in replies]


@pytest.fixture
def batch(tmp_path, scripted_folder, monkeypatch):
    monkeypatch.setattr(run_batch, "tune_process", lambda: None)
    level = logging.getLogger("aserve").level
    yield Batch(tmp_path, scripted_folder)
    logging.getLogger("aserve").setLevel(level)


@pytest.fixture
def finished(batch):
    batch.write(CLEAN)
    assert batch.run() == 0
    return batch


def test_every_route_answers_as_the_server_does_in_the_inputs_order(batch, gpt):
    ask = {"model": "m", "messages": CUED["messages"], "temperature": 0}
    cue = {"chat_template_kwargs": CUED["chat_template_kwargs"]}
    batch.write(
        [
            request("slow", prompt="<story>", ignore_eos=True, max_tokens=100),
            request("chat", "/v1/chat/completions", **ask, **cue, n=2, logprobs=True),
            request("response", "/v1/responses", input="Hi", **cue),
            request("message", "/v1/messages", **ask, **cue, max_tokens=32),
            request(7, "/generate", text="<other>", sampling_params={"temperature": 0}),
        ]
    )
    assert batch.run() == 0
    results = batch.results()
    assert [result["custom_id"] for result in results] == ["slow", "chat", "response", "message", 7]
    assert [(result["response"]["status_code"], result["error"]) for result in results] == [(200, None)] * 5
    assert len({result["id"] for result in results}) == 5
    slow, chat, response, message, generated = (result["response"]["body"] for result in results)
    served = gpt.chat.completions.create(**ask, n=2, extra_body=cue)
    assert [choice["message"]["content"] for choice in chat["choices"]] == [c.message.content for c in served.choices]
    assert (chat["object"], chat["usage"]["total_tokens"]) == ("chat.completion", served.usage.total_tokens)
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == STORY
    assert (slow["usage"]["completion_tokens"], generated["text"]) == (100, "Bye")


def test_a_bad_line_fails_alone_and_says_why(batch, caplog):
    bad = [
        ('{"custom_id": "cut", "url": ', None, 400, "not valid JSON, at column"),
        (CLEAN[0] + ",", None, 400, "not valid JSON"),
        ("[" * 5000, None, 400, "not valid JSON"),
        ("[1]", None, 400, "one JSON object"),
        (request("latin-1", prompt="caf\udce9"), None, 400, "not UTF-8"),
        (request(None, prompt="a"), None, 400, "custom_id is required"),
        (request(["x"], prompt="a"), None, 400, "custom_id must be a string"),
        (request("a", prompt="a"), "a", 400, "line 1 has the same"),
        (request("get", prompt="a").replace("POST", "GET"), "get", 400, "method must be POST"),
        (request("url", "/v1/moderations", input="a"), "url", 404, "/v1/chat/completions"),
        ('{"custom_id": "bare", "url": "/generate"}', "bare", 400, "body is required"),
        ('{"custom_id": "text", "url": "/generate", "body": "a"}', "text", 400, "body must be a JSON object"),
        (request("stream", prompt="a", stream=True), "stream", 400, "stream is refused"),
        (request("field", prompt="a", top_p=7), "field", 400, "top_p must be"),
        (request("long", prompt="a" * 300), "long", 400, "maximum context length"),
        (request("large", prompt="a" * 9000), "large", 413, "--max-body-size"),
        (request("regex", prompt="a", regex="("), "regex", 400, "regex"),
    ]
    batch.write([CLEAN[0], "", *(line for line, *_ in bad), CLEAN[2]])
    assert batch.run("--context-length", 256, "--max-body-size", 8000) == 0
    first, *failed, last = batch.results()
    assert [result["response"]["body"]["choices"][0]["text"] for result in (first, last)] == [STORY, "Bye"]
    for number, (result, (_, custom_id, status, cause)) in enumerate(zip(failed, bad, strict=True), 3):
        error, response = result["error"], result["response"]
        assert (result["custom_id"], response["status_code"], error["line"]) == (custom_id, status, number)
        assert cause in error["message"] == response["body"]["error"]["message"]
    assert f"2 succeeded, {len(bad)} failed" in caplog.messages[-1]
    assert batch.run() == 0
    assert f"2 succeeded, {len(bad)} failed" in caplog.messages[-1]


def test_a_file_as_people_save_it_gives_the_clean_ones_results(finished):
    expected, text = finished.outcomes(), "\n".join(CLEAN)
    for data in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        ("\n \t\n" + text.replace("\n", " \n\n  ") + "\n\n").encode(),
        (text + "\n").replace("\n", "\r\n").encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in CLEAN),
        text.replace("POST", "post").replace("/v1/chat/completions", "V1/Chat/Completions/").encode(),
    ):
        finished.input.write_bytes(data)
        finished.output.unlink()
        assert finished.run() == 0
        assert finished.outcomes() == expected


def test_a_small_queue_and_little_room_for_results_only_slow_it_down(batch, monkeypatch):
    monkeypatch.setattr(batch_output, "_MAX_HELD_BYTES", 1000)
    lengths = [40 if index % 8 == 0 else 1 for index in range(24)]
    batch.write(request(i, prompt="a", n=1 + i % 3, max_tokens=n, ignore_eos=True) for i, n in enumerate(lengths))
    assert batch.run("--max-running-requests", 3, "--max-queued-requests", 1) == 0
    counts = [result["response"]["body"]["usage"]["completion_tokens"] for result in batch.results()]
    assert counts == [(1 + index % 3) * length for index, length in enumerate(lengths)]


def test_a_run_resumes_from_wherever_the_output_was_cut(finished):
    expected, whole = finished.outcomes(), finished.output.read_bytes()
    first = whole.index(b"\n") + 1
    for cut, zeros in ((5, 0), (first - 1, 0), (first, 0), (first + 100, 512)):
        finished.output.write_bytes(whole[:cut] + b"\0" * zeros)
        assert finished.run() == 0
        assert finished.outcomes() == expected
        assert cut < first or finished.output.read_bytes().startswith(whole[:first])


def test_a_finished_batch_loads_no_model_and_lines_may_be_added_to_it(finished):
    whole = finished.output.read_bytes()
    finished.input.write_bytes("\r\n\r\n".join(CLEAN).encode("utf-8-sig"))
    assert finished.run("--tokenizer-path", "/nowhere") == 0
    assert finished.output.read_bytes() == whole
    finished.write([*CLEAN, request("d", prompt="<other>")])
    assert finished.run() == 0
    assert finished.output.read_bytes().startswith(whole)
    assert [result["custom_id"] for result in finished.results()] == ["a", "b", "c", "d"]


def test_an_output_that_belongs_to_something_else_is_refused_and_left_alone(finished, capsys):
    whole = finished.output.read_bytes()
    for lines, content, flags, cause in (
        (CLEAN, whole, ["--served-model-name", "another"], "line 1 is not this model's result for line 1"),
        ([CLEAN[0], "", request("b", prompt="edited")], whole, [], "line 2 is not this model's result for line 3"),
        (CLEAN[:2], whole, [], "line 3 is not this model's result for any line"),
        (CLEAN, b"My notes", [], "cannot be resumed"),
        (CLEAN, b"[]\n", [], "cannot be resumed"),
        (CLEAN, whole, ["-o", finished.input], "cannot be resumed"),
    ):
        finished.write(lines)
        finished.output.write_bytes(content)
        before = finished.input.read_bytes()
        assert finished.run(*flags) == 1
        assert cause in capsys.readouterr().err
        assert (finished.input.read_bytes(), finished.output.read_bytes()) == (before, content)


def test_files_that_cannot_serve_are_refused_before_the_model_loads(batch, capsys):
    pretty = json.dumps([json.loads(line) for line in CLEAN], indent=2).encode()
    for content, flags, cause in (
        (b"", ["-i", batch.input.parent / "absent"], "absent cannot be read: No such file"),
        (b"", ["-i", batch.input.parent], "cannot be read: Is a directory"),
        (b"", ["-o", batch.input.parent / "absent" / "out"], "out cannot be written: No such file"),
        (pretty, [], "Each request takes exactly one line"),
        (b"id,prompt\n1,Hi\n", [], "holds no request in OpenAI's batch format; line 1"),
        (CLEAN[0].encode("utf-16")[:-1], [], "is not UTF-8 text"),
    ):
        batch.input.write_bytes(content)
        assert batch.run(*flags, "--tokenizer-path", "/nowhere") == 1
        assert cause in capsys.readouterr().err
        assert not batch.output.exists()
    batch.write([])
    assert (batch.run("--tokenizer-path", "/nowhere"), batch.results()) == (0, [])


def test_a_full_disk_ends_the_run_with_its_cause(batch, capsys):
    batch.write(CLEAN)
    assert batch.run("-o", "/dev/full") == 1
    assert "cannot be written: No space left" in capsys.readouterr().err


def test_it_reads_a_pipe_writes_the_standard_output_and_shows_a_bar_in_a_terminal(batch, capfd, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    os.mkfifo(batch.input)
    threading.Thread(target=batch.write, args=[CLEAN]).start()
    assert batch.run("-o", "-") == 0
    output, errors = capfd.readouterr()
    assert [json.loads(line)["custom_id"] for line in output.encode().splitlines()] == ["a", "b", "c"]
    assert "3/3" in errors


def test_the_request_log_names_each_line_as_its_result_does_at_any_log_level(batch, capfd, monkeypatch):
    monkeypatch.setattr(request_log, "logger", logging.getLogger(f"{request_log.__name__}.of_this_test"))
    batch.write(CLEAN)
    assert batch.run("--log-requests", "--log-requests-format", "json", "--log-level", "error") == 0
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    finished = {line["request_id"] for line in lines if line["event"] == "request.finished"}
    assert finished == {result["response"]["request_id"] for result in batch.results()}


def test_signals_and_a_dead_engine_lose_and_repeat_nothing(batch, capsys):
    """Each process is stopped at the line whose prompt has as many tokens as it is told."""
    batch.write(request(index, prompt=[5] * (index + 1), max_tokens=2) for index in range(40))

    def command(length, fault):
        script = f"""
import sys, time, aserve.cli, aserve.scheduling.sequence as sequence
init = sequence.Sequence.__init__
def init_or_fail(self, request, *arguments, **keywords):
    if len(request.prompt) == {length}: {fault}
    init(self, request, *arguments, **keywords)
sequence.Sequence.__init__ = init_or_fail
sys.exit(aserve.cli.main())
"""
        return process("-c", script, *batch.arguments, "--max-running-requests", 2)

    async def interrupt(kept, length, number):
        async def has_grown():
            return batch.output.exists() and len(batch.output.read_bytes()) > len(kept)

        async with command(length, "time.sleep(600)" if number else "1 / 0") as child:
            if number:
                await eventually(has_grown)
                assert batch.run() == 1
                assert "Another run is writing" in capsys.readouterr().err
                child.send_signal(number)
            return (await child.stdout.read()).decode(), await child.wait()

    kept = b""
    for length, number, status in ((10, signal.SIGKILL, -9), (20, signal.SIGTERM, 143), (30, None, 1)):
        log, returned = asyncio.run(interrupt(kept, length, number))
        assert returned == status, log
        assert status == -9 or f"{len(batch.results())} of 40 results are written; the same command resumes" in log
        assert batch.output.read_bytes().startswith(kept)
        kept = batch.output.read_bytes().rpartition(b"\n")[0] + b"\n"
    assert batch.run() == 0
    assert batch.output.read_bytes().startswith(kept)
    assert [(custom_id, tokens) for custom_id, _, tokens in batch.outcomes()] == [(i, i + 1) for i in range(40)]
