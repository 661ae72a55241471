"""A bad request gets a 4xx that names the cause, before any stream starts, and harms nobody."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest

from aserve.tokenization import stop_regex
from tests.api.gate import Gate
from tests.api.models import STORY, TOKENIZER, VOCAB_SIZE, save_tokenizer
from tests.api.serving import ENDLESS, serving
from tests.tiny import save_tiny_model

USER = [{"role": "user", "content": "Hi"}]
BAD_IDS = (None, -1, 1.5, True, "a", VOCAB_SIZE, 2**40, 10**30)


def with_call(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return [*USER, {"role": "assistant", "content": None, "tool_calls": [call]}]


def either_key(level):
    """Each level multiplies the work of compiling by four."""
    return {"anyOf": [{"type": "object", "properties": {f"{level}{key}": {"type": "integer"}}} for key in "abcd"]}


BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt is required"),
    ({"prompt": []}, "empty"),
    ({"prompt": "", "add_special_tokens": False}, "empty"),
    ({"prompt": [[5], []]}, "empty"),
    ({"prompt": 7}, "prompt must be"),
    ({"prompt": ["a", 7]}, "prompt must be"),
    *[({"prompt": [5, bad]}, "token id in prompt") for bad in BAD_IDS],
    *[({"stop_token_ids": [bad]}, "stop_token_ids") for bad in BAD_IDS],
    *[({"logit_bias": {bad: 1}}, "logit_bias") for bad in ("-1", "1.5", "a", str(VOCAB_SIZE), "9" * 5000)],
    ({"logit_bias": {"5": 1e39}}, "logit_bias.5"),
    ({"logit_bias": [1]}, "logit_bias"),
    *[({"temperature": bad}, "temperature") for bad in (-1, 1e39, "hot", True)],
    *[({"top_p": bad}, "top_p") for bad in (0, 1.1)],
    ({"prompt_logprobs": 0}, "prompt_logprobs is refused"),
    ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern is refused"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    *[({"max_tokens": bad}, "max_tokens") for bad in (-1, 1.5, "eight")],
    ({"max_tokens": 10**20}, "maximum context length is 512 tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    *[({"n": bad}, "n must be") for bad in (0, 4097)],
    ({"prompt": ["a"] * 100, "n": 100}, "limit is 4096"),
    ({"logprobs": 10**6}, "logprobs"),
    ({"prompt": [5] * 400, "echo": True, "logprobs": 200, "n": 100}, "prompt logprobs"),
    ({"n": 4096, "json_schema": {"title": "a" * 30_000}}, "its samples"),
    *[({"timeout": bad}, "timeout") for bad in (-1, "soon")],
    ({"priority": "high"}, "priority"),
    ({"cache_salt": 7}, "cache_salt"),
    ({"max_tokens": 400, "logprobs": 256, "n": 128}, "output logprobs"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["a"] * 33}, "limit is 32"),
    ({"stop": "a" * 5000}, "4096 characters"),
    ({"stop_regex": "("}, "stop_regex"),
    ({"stop_regex": "a*"}, "empty text"),
    ({"stop_regex": "(a{9999}){9999}"}, "repeat counts"),
    ({"stop_regex": "(?x)a{9 999 999}"}, "verbose"),
    ({"regex": "("}, "grammar"),
    ({"regex": "a?" * 60_000}, "optional parts"),
    ({"json_schema": {"pattern": "(a|)" * 60_000}}, "optional parts"),
    ({"json_schema": {"anyOf": [{"patternProperties": {"a?" * 60_000: {}}}]}}, "optional parts"),
    ({"json_schema": {"allOf": [either_key(level) for level in range(12)]}}, "too large"),
    ({"json_schema": "{"}, "grammar"),
    ({"json_schema": {"type": "nothing"}}, "grammar"),
    ({"regex": "a", "guided_choice": ["a"]}, "regex and guided_choice"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema is required"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"lora_path": "x"}, "lora_path"),
    ({"model": "org/tiny:adapter"}, "LoRA"),
    ({"suffix": "x"}, "suffix"),
    ({"echo": "yes"}, "echo"),
    ({"rid": "x" * 5000}, "rid"),
    ({"model": "x" * 5000}, "model must be at most"),
    ({"ignored": "[" * 1_000_001}, "opening brackets"),
]
BAD_GENERATES = [
    ({"text": None}, "either text or input_ids"),
    ({"input_ids": [5]}, "either text or input_ids"),
    ({"sampling_params": {"temprature": 1}}, "sampling_params.temprature"),
    ({"sampling_params": {"top_p": 7}}, "sampling_params.top_p"),
    ({"text": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
    ({"text": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "same for every prompt"),
    ({"text": ["a", "b"], "rid": ["x", "x"]}, "already in use"),
    ({"return_logprob": True, "logprob_start_len": 99}, "logprob_start_len"),
    *[({"text": None, "input_ids": [5, bad]}, "token id in input_ids") for bad in BAD_IDS],
    *[({"return_logprob": True, "token_ids_logprob": [bad]}, "token_ids_logprob") for bad in BAD_IDS],
    ({"text": ["a"] * 9, "sampling_params": [{"stop_regex": f"(?:ab|{n}){{9999}}"} for n in range(9)]}, "add up"),
    ({"image_data": "cat.png"}, "image_data"),
    ({"return_hidden_states": True}, "return_hidden_states"),
]
BAD_CHATS = [
    ({"messages": []}, "at least one"),
    ({"messages": "Hi"}, "messages must be a list"),
    ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
    ({"messages": with_call(7)}, "arguments must be a JSON object"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    ({"chat_template_kwargs": {"messages": []}}, "must not set messages"),
    ({"top_logprobs": 2}, "logprobs"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "base", "cases"),
    [
        ("/v1/completions", {"prompt": "Hi"}, BAD_COMPLETIONS),
        ("/generate", {"text": "Hi"}, BAD_GENERATES),
        ("/v1/chat/completions", {"messages": USER}, BAD_CHATS),
    ],
    ids=["completions", "generate", "chat"],
)
async def test_each_bad_field_is_named_and_neighbours_are_unharmed(tiny, path, base, cases, stream):
    neighbour = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True}
    running = asyncio.create_task(tiny.complete(**neighbour))
    for fields, cause in cases:
        assert cause in await tiny.refusal(path, {**base, **fields, "stream": stream}), fields
    assert (await running)["choices"] == (await tiny.complete(**neighbour))["choices"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
    ],
    ids=range(8),
)
async def test_malformed_bodies(tiny, body):
    assert "JSON" in await tiny.refusal("/v1/completions", data=body)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_other_encodings_and_spellings_of_numbers(scripted, encoding):
    body = json.dumps({"prompt": "é<story>", "max_tokens": 20.0, "temperature": "0.0"}, ensure_ascii=False).encode(
        encoding
    )
    status, text = await scripted.send("/v1/completions", data=body)
    assert status == 200
    assert json.loads(text)["choices"][0]["text"] == STORY


async def test_values_beyond_the_vocabulary_or_a_tensor_type_are_clamped(tiny):
    for fields in (
        {"top_k": 10**18},
        {"seed": -(2**63)},
        {"seed": 10**30},
        {"temperature": 3e38},
        {"top_p": 1e-300},
        {"logit_bias": {"5": 3e38}, "temperature": 1e-6},
    ):
        reply = await tiny.complete(**{"prompt": "Hi", "temperature": 1, "ignore_eos": True, "logprobs": 2, **fields})
        assert reply["usage"]["completion_tokens"] == 16


async def test_unset_extensions_and_unknown_fields_are_accepted(tiny):
    unset = {"lora_path": None, "image_data": [None], "return_hidden_states": False, "priority": 1, "novel": 1}
    parameters = {"max_new_tokens": 2, "regex": "", "stop": None, "custom_params": {"a": 1}, "ignore_eos": True}
    assert (
        len((await tiny.json("/generate", {"text": "Hi", "sampling_params": parameters, **unset}))["output_ids"]) == 2
    )


async def test_error_shapes(tiny):
    body = json.loads((await tiny.send("/v1/completions", {}))[1])
    assert (body["object"], body["code"], body["type"]) == ("error", 400, "BadRequestError")
    assert body["message"] == body["error"]["message"]
    assert "no route" in await tiny.refusal("/v1/moderations", {}, status=404)
    assert "POST" in await tiny.refusal("/v1/completions", status=405)


async def test_prompt_plus_max_tokens_may_equal_the_context(tiny):
    for max_tokens in (11, 12):
        reply = await tiny.complete(prompt=[5] * 500, max_tokens=max_tokens, ignore_eos=True)
        assert reply["usage"]["total_tokens"] == 500 + max_tokens
    message = await tiny.refusal("/v1/completions", {"prompt": [5] * 500, "max_tokens": 13})
    assert "maximum context length is 512 tokens" in message


async def test_a_huge_prompt_is_refused_without_being_tokenized_whole(tiny):
    message = await tiny.refusal("/v1/completions", {"prompt": "word " * 2_000_000})
    assert "maximum context length is 512 tokens" in message
    assert int(message.split("at least ")[1].split(":")[0]) < 10_000


async def test_a_rid_in_use_is_refused_until_its_request_has_ended(scripted):
    reply = await scripted.open_stream({**ENDLESS, "rid": "mine"})
    assert "already in use" in await scripted.refusal("/generate", {"text": "Hi", "rid": "mine"})
    reply.close()
    await scripted.until_load(0)
    assert (await scripted.json("/generate", {"text": "<story>", "rid": "mine"}))["meta_info"]["id"] == "mine"


async def test_a_failing_decoder_or_parser_ends_only_its_request(scripted, monkeypatch):
    def fail(*arguments):
        raise KeyError("fault")

    neighbour = await scripted.open_stream()
    monkeypatch.setattr("aserve.tokenization.stops.StopChecker.feed", fail)
    monkeypatch.setattr("aserve.api.replies.parsers.ReplyParser.feed", fail)
    for path, body in (("/v1/completions", {**ENDLESS, "stop": "x"}), ("/v1/chat/completions", {"messages": USER})):
        assert "KeyError" in await scripted.refusal(path, body, status=500)
        assert (await scripted.events(path, body))[-1]["error"]["code"] == 500
    await scripted.until_load(1)
    assert await scripted.text(prompt="<story>") == (STORY, "stop")
    neighbour.close()


async def test_the_samples_of_a_request_share_one_budget_for_stop_patterns(scripted, monkeypatch):
    monkeypatch.setattr(
        "aserve.tokenization.stops.time", SimpleNamespace(thread_time=itertools.count(0, 0.005).__next__)
    )
    body = {"prompt": "<story>", "max_tokens": 2, "stop_regex": "never"}  # Each search seems to take 10 ms.
    assert await scripted.status("/v1/completions", body) == 200
    assert "too long" in await scripted.refusal("/v1/completions", {**body, "n": 32})
    await scripted.until_load(0)


async def test_cheap_patterns_and_schemas_are_not_taken_for_costly_ones(scripted):
    uuid = "-".join(f"[0-9a-f]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
    patterns = [f"{name}={uuid}" for name in ("id", "ref", "key")]
    assert await scripted.text(prompt="<story>", stop_regex=patterns) == (STORY, "stop")
    schema = {"enum": ["Why?"], "description": "**Really?**" * 3000}
    assert await scripted.text(prompt="<story>", json_schema=schema) == ('"Why?"', "stop")


async def test_a_batch_compiles_its_shared_stop_pattern_once_and_off_the_loop(scripted, monkeypatch):
    compiled = []
    gate = Gate(monkeypatch, stop_regex, "_compile", lambda source: not compiled.append(source))
    body = {"text": ["<story>"] * 3, "sampling_params": [{"stop_regex": r"\bEN\b|came", "temperature": 0}] * 3}
    replies = asyncio.create_task(scripted.json("/generate", body))
    await gate.reached()
    assert await scripted.status("/health") == 200
    gate.open()
    assert [reply["text"] for reply in await replies] == ["Once upon a time, the END "] * 3
    assert len(compiled) == 1


@pytest.mark.parametrize("depth", [300, 1000, 1100])
async def test_deep_nesting_is_served_or_refused_but_never_fails_the_server(scripted, depth):
    nested, schema = '{"a":' * depth + "1" + "}" * depth, '{"items":' * depth + "{}" + "}" * depth
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": "NESTED"}]}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": "SCHEMA"}}}}
    for path, body in (
        ("/v1/chat/completions", {"messages": with_call(nested)}),
        ("/v1/chat/completions", {"messages": with_call(nested[:-1])}),
        ("/v1/chat/completions", {"messages": with_call("NESTED")}),
        ("/v1/chat/completions", {"messages": USER, "tools": [tool], "tool_choice": "required"}),
        ("/v1/chat/completions", {"messages": USER, "user": "NESTED", "json_schema": schema}),
        ("/v1/messages", {"messages": [*USER, use]}),
        ("/v1/messages/count_tokens", {"messages": [*USER, use]}),
        ("/v1/responses", {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": nested}]}),
    ):
        data = json.dumps({"model": "m", "max_tokens": 1, **body})
        status, text = await scripted.send(path, data=data.replace('"NESTED"', nested).replace('"SCHEMA"', schema))
        assert status in (200, 400), (path, text[:300])


async def test_a_regex_that_proves_too_complex_in_mid_generation_is_the_clients_fault(tiny):
    letter = str(TOKENIZER.token_to_id("a"))
    body = {"prompt": "Hi", "regex": r"(\w{1,50}\s?){50,400}", "max_tokens": 450, "logit_bias": {letter: 100}}
    assert "grammar could not be followed" in await tiny.refusal("/v1/completions", body)


async def test_the_letter_case_of_names_and_keywords_changes_nothing(scripted):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"Type": {"const": "A"}}}}}
    clean = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "chat_template_kwargs": {"cue": "story"},
        "tools": [tool],
        "tool_choice": "auto",
        "reasoning_effort": "none",
        "max_tokens": 3,
        "top_k": 1,
        "return_token_ids": True,
    }
    respelled = {
        "Messages": [{"Role": "User", "Content": [{"TYPE": "Text", "Text": "Hi"}]}],
        "chatTemplateKwargs": {"cue": "story"},
        "Tools": [{"Type": "Function", "Function": {"Name": "f", "Parameters": tool["function"]["parameters"]}}],
        "tool_choice": "Auto",
        "reasoning_effort": "None",
        "MAX_TOKENS": 3,
        "topK": 1,
        "Return_Token_Ids": True,
    }
    saved = ("\ufeff\n" + json.dumps(respelled, indent=2) + "\n\n").replace("\n", "\r\n").encode()
    status, text = await scripted.send("/v1/chat/completions", data=saved)
    assert status == 200, text
    assert json.loads(text)["choices"] == (await scripted.json("/v1/chat/completions", clean))["choices"]
    assert "lora_path" in await scripted.refusal("/generate", {"Text": "Hi", "Lora_Path": "x"})


async def test_messages_take_only_one_constraint(scripted):
    output = {"format": {"type": "json_schema", "schema": {}}}
    body = {"model": "m", "max_tokens": 1, "messages": USER, "regex": "a", "output_config": output}
    assert "one constraint" in await scripted.refusal("/v1/messages", body)


async def test_limits_of_a_small_model_and_pool(tmp_path):
    rows = TOKENIZER.token_to_id("<story>")
    save_tiny_model(tmp_path, vocab_size=rows)
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    async with serving(tmp_path, max_total_tokens=128, max_body_size=10_000) as client:
        assert f"from 0 to {rows - 1}" in await client.refusal("/v1/completions", {"prompt": "<story>"})
        assert "no chat template" in await client.refusal("/v1/chat/completions", {"messages": USER})
        assert "KV cache holds only" in await client.refusal("/v1/completions", {"prompt": [5] * 200})
        assert "--max-body-size" in await client.refusal("/v1/completions", {"prompt": "a" * 20_000}, status=413)

        async def without_length():
            for _ in range(20):
                yield b" " * 1000

        assert "--max-body-size" in await client.refusal("/v1/completions", data=without_length(), status=413)
        assert await client.status("/v1/completions", {"prompt": "Hi"}) == 200
