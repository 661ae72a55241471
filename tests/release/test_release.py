"""Everything that release 7a05ba9 offered is still there.

The record is what the functions below observed of that release. Additions pass without a change to it, so a failure
means that a user's program would break: mend the code, not the record. Internal modules may move, so none is used here
but the parser of flags.
"""

import dataclasses
import inspect
import json
import logging
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import aserve
from aserve.cli import main
from aserve.cli.flags import make_parser, parse
from tests.api.models import cue, save_scripted_model
from tests.api.serving import Client, serving_in_thread

HERE = Path(__file__).parent
RECORD = json.loads((HERE / "7a05ba9.json").read_text())


def missing(recorded, observed, path=""):
    """What the record holds and the observation does not."""
    if isinstance(recorded, dict) and isinstance(observed, dict):
        gone = [f"{path}/{key} is gone" for key in recorded if key not in observed]
        kept = [key for key in recorded if key in observed]
        return gone + [loss for key in kept for loss in missing(recorded[key], observed[key], f"{path}/{key}")]
    return [] if recorded == observed else [f"{path} was {recorded!r}, and is {observed!r}"]


def parameters(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        text = parameter.kind.name.lower()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            text += f" {position}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            text += ", required"
        found[parameter.name] = text
    return found


def library():
    found = {}
    for name in aserve.__all__:
        value = getattr(aserve, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            found[name] = {"bases": {base.__name__: True for base in value.__mro__[1:-2]}}
        elif dataclasses.is_dataclass(value):
            found[name] = {"parameters": parameters(value)}
        elif inspect.isclass(value):
            found[name] = {}
            for member, method in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_") or member in ("__init__", "__aenter__", "__aexit__"):
                    found[f"{name}.{member}"] = describe(method)
        else:
            found[name] = describe(value) if callable(value) else {}
    return found


def describe(function):
    return {"awaited": inspect.iscoroutinefunction(function), "parameters": parameters(function)}


def test_library():
    observed = library()
    assert missing(RECORD["library"], observed) == []
    for name, recorded in RECORD["library"].items():
        added = [
            text for key, text in observed[name].get("parameters", {}).items() if key not in recorded["parameters"]
        ]
        assert not any(text.endswith("required") for text in added), f"{name} has a new required parameter"


def settings_of(line, names):
    try:
        settings, _ = parse(make_parser("aserve", ""), shlex.split(line))
    except aserve.StartError as error:
        return str(error)
    return json.loads(json.dumps({name: getattr(settings, name) for name in names if hasattr(settings, name)}))


def test_defaults():
    assert missing(RECORD["defaults"], settings_of("m", RECORD["defaults"])) == []


@pytest.mark.parametrize("section", ["flags", "choices", "foreign flags"])
def test_command_lines(section):
    observed = {line: settings_of(line, values) for line, values in RECORD[section].items()}
    assert missing(RECORD[section], observed) == []


@pytest.mark.parametrize("name", ["config-v1.yaml", "config-v1.json"])
def test_config_files(name):
    line, recorded = shlex.join(["--config", str(HERE / name)]), RECORD["config"]
    assert missing(recorded, settings_of(line, recorded)) == []
    assert settings_of(f"{line} --port 1", ["port"]) == {"port": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    save_scripted_model(folder)
    return folder


@pytest.fixture
def run(capsys):
    def run(*words):
        try:
            status = main(words)
        except SystemExit as leaving:
            status = leaving.code
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    logger = logging.getLogger("aserve")
    level = logger.level
    yield run
    logger.setLevel(level)  # The command sets it for the whole process.


def test_commands(run):
    for line, start in RECORD["commands"].items():
        assert run(*line.split()).startswith(start), line


def bench_line(folder, flags):
    return ["bench", "latency", str(folder), "--device", "cpu", "--max-total-tokens", "2048", *flags.split()]


def test_bench_latency(run, folder):
    """Its own flags are not settings, so only a run shows where they land."""
    for flags, heading in RECORD["bench latency"].items():
        assert heading in run(*bench_line(folder, flags)).splitlines()


KEY = {"Authorization": "Bearer key"}
SERVERS = {"plain": {}, "drafting": {"speculative_algorithm": "NGRAM", "api_key": "key", "max_body_size": 4096}}


@pytest.fixture(scope="module")
def urls(folder):
    with (
        serving_in_thread(folder, served_model_name="org/tiny", reasoning_parser="qwen3", **SERVERS["plain"]) as plain,
        serving_in_thread(folder, **SERVERS["drafting"]) as drafting,
    ):
        yield {"plain": plain, "drafting": drafting}


async def methods(url, path):
    """The status that each method gets for an empty object, where the route takes it."""
    async with Client(url) as client:
        statuses = {
            method: await client.status(path, {} if method in ("POST", "PUT") else None, method=method)
            for method in ("GET", "HEAD", "POST", "PUT", "OPTIONS")
        }
    return {method: status for method, status in statuses.items() if status not in (404, 405)}


async def test_routes(urls):
    assert missing(RECORD["routes"], {path: await methods(urls["plain"], path) for path in RECORD["routes"]}) == []


def ask(paths, body=None, server="plain", headers=KEY):
    return paths.split(), body, server, headers


def chat(script, **body):
    messages, variables = [{"role": "user", "content": "Hi"}], {"cue": cue(script)}
    return {"model": "m", "messages": messages, "chat_template_kwargs": variables, "max_tokens": 32, **GREEDY, **body}


def generate(**sampling):
    return {"text": "Hi<story>", "sampling_params": {**GREEDY, **sampling}}


GREEDY = {"temperature": 0}
PROMPT = {"prompt": "Hi<story>", **GREEDY}
DETAILS = {"return_token_ids": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SCORES = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [5]}
FUNCTIONS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("weather", "clock")]
GENERATIONS = {
    "generate": ask("/generate", generate()),
    "generate, logprobs": ask("/generate", {**generate(max_new_tokens=3), **SCORES, "return_text_in_logprobs": True}),
    "generate, samples": ask("/generate", generate(n=2, stop="upon")),
    "generate, drafts": ask("/generate", generate(), "drafting"),
    "completion": ask("/v1/completions", PROMPT),
    "completion, details": ask("/v1/completions", {**PROMPT, **DETAILS, "logprobs": 2, "echo": True, "stop": "came"}),
    "chat, reasoning": ask("/v1/chat/completions", chat("think", stream_options={"include_usage": True})),
    "chat, details": ask("/v1/chat/completions", chat("story", logprobs=True, top_logprobs=2, stop="came", **DETAILS)),
    "chat, tools": ask("/v1/chat/completions", chat("calls", tools=FUNCTIONS)),
    "message, reasoning": ask("/v1/messages", chat("think", stop_sequences=["two"])),
    "message, tools": ask("/v1/messages", chat("calls", tools=TOOLS)),
}
REQUESTS = {
    **GENERATIONS,
    **{
        f"{name}, streamed": (paths, {**body, "stream": True}, *rest)
        for name, (paths, body, *rest) in GENERATIONS.items()
    },
    "count tokens": ask("/v1/messages/count_tokens", chat("story")),
    "tokenize": ask("/tokenize /v1/tokenize", {"prompt": "Hi"}),
    "tokenize, batch": ask("/tokenize /v1/tokenize", {"prompt": ["Hi", "Ho"]}),
    "detokenize": ask("/detokenize /v1/detokenize", {"tokens": [50]}),
    "detokenize, batch": ask("/detokenize /v1/detokenize", {"tokens": [[50], [51]]}),
    "models": ask("/v1/models"),
    "model": ask("/v1/models/org/tiny"),
    "model info": ask("/model_info /get_model_info"),
    "server info": ask("/server_info /get_server_info"),
    "server info, drafts": ask("/server_info", server="drafting"),
    "loads": ask("/v1/loads"),
    "health": ask("/health /health_generate /ready"),
    "page": ask("/"),
    "flush": ask("/flush_cache"),
    "abort": ask("/abort_request", {"rid": "nobody"}),
    "bad request": ask("/generate /v1/completions /v1/chat/completions /tokenize /detokenize /abort_request", {}),
    "no key": ask("/v1/models", server="drafting", headers={}),
    "not found": ask("/v1/models/other /nowhere"),
    "wrong method": ask("/v1/completions"),
    "too large": ask("/v1/completions", {"prompt": "a" * 5000}, "drafting"),
    "message, bad request": ask("/v1/messages /v1/messages/count_tokens", {}),
    "message, no key": ask("/v1/messages", {}, "drafting", headers={}),
}
TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


def walk(value, path):
    """Every nested path, with its JSON type."""
    if isinstance(value, dict):
        # Clients tell objects apart by these values, so each kind has a path of its own.
        tag = value.get("object", value.get("type"))
        path += f"<{tag}>" if isinstance(tag, str) else ""
        is_by_token = path.endswith("logprobs.top_logprobs[]")
        for key, item in value.items():
            yield from walk(item, f"{path}.{'*' if is_by_token else key}")
    elif isinstance(value, list):
        is_triple = "logprobs" in path and len(value) == 3 and isinstance(value[1], int) and isinstance(value[2], str)
        for index, item in enumerate(value):
            yield from walk(item, f"{path}[{index if is_triple else ''}]")
    if not (value and isinstance(value, dict | list)):  # Their items already imply the others.
        yield path, TYPES[type(value)]


async def reply(url, path, body, headers):
    """The status and media type, and the types at each path, over all the events of a stream."""
    async with Client(url) as client:
        response = await client.session.request(
            "GET" if body is None else "POST", url + path, json=body, headers=headers
        )
        text = await response.text()
    fields = []
    if response.content_type == "application/json":
        fields += walk(json.loads(text), "$")
    elif response.content_type == "text/event-stream":
        for name, data in re.findall(r"^(?:event: (.*)\n)?data: (.*)$", text, re.MULTILINE):
            fields += [("$.[DONE]", "string")] if data == "[DONE]" else walk(json.loads(data), name or "$")
    types = defaultdict(set)
    for field, kind in fields:
        types[field].add(kind)
    return f"{response.status} {response.content_type}" if text else str(response.status), dict(types)


def is_kept(path, kinds, types):
    seen = set(types.get(path, ()))
    for other in types:  # What was empty may since have been filled.
        if other.startswith((f"{path}.", f"{path}<", f"{path}[")):
            seen.add("array" if other[len(path)] == "[" else "object")
    if "integer" in seen:
        seen.add("number")
    # Whether a stream shows a null before the value depends on how its tokens fall into events.
    return bool(seen) and set(kinds.split("|")) - {"null"} <= seen


@pytest.mark.parametrize("name", RECORD["replies"])
async def test_replies(urls, name):
    paths, body, server, headers = REQUESTS[name]
    recorded = RECORD["replies"][name]
    fields = [
        f"{parent}.{field}".rsplit(":", 1)
        for parent, lines in recorded["fields"].items()
        for field in " ".join(lines).split()
    ]
    for path in paths:
        status, types = await reply(urls[server], path, body, headers)
        assert status == recorded["status"], path
        assert [(field, kinds) for field, kinds in fields if not is_kept(field, kinds, types)] == [], path


async def metrics(url):
    async with Client(url) as client:
        await client.complete(**PROMPT)  # A histogram need not show before its first observation.
        _, text = await client.send("/metrics")
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_metrics(urls):
    assert missing(RECORD["metrics"], await metrics(urls["plain"])) == []
