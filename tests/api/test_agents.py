"""What keeps an agent's run going: replies as history, every block and value, stops, budgets and loose schemas."""

import json
import re
from statistics import fmean

import pytest

from tests.api.models import STORY, TOKENIZER, cue
from tests.api.serving import POOL
from tests.api.test_chat import TOOLS, USER, chat, rendered

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CLAUDE_TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("weather", "clock")]


def body_of(script, **more):
    variables = {"cue": cue(script)}
    return {"model": "m", "messages": USER, "max_tokens": 99, "chat_template_kwargs": variables, "top_k": 1, **more}


async def counted(client, **body):
    return (await client.json(f"{MESSAGES}/count_tokens", body))["input_tokens"]


@pytest.mark.parametrize("script", ["think", "calls"])
async def test_a_reply_is_good_history_wherever_it_was_cut(scripted, script):
    for limit in range(8):
        body = body_of(script, max_tokens=limit)
        message = (await scripted.json(CHAT, {**body, "tools": TOOLS}))["choices"][0]["message"]
        prompt = await rendered(scripted, messages=[*USER, message, *USER], tools=TOOLS)
        assert (message["content"] or "") in prompt and prompt.count('{"name": "weather", "arg') == (
            bool(message["tool_calls"])
        )
        blocks = (await scripted.json(MESSAGES, {**body, "tools": CLAUDE_TOOLS}))["content"]
        for following in ([], USER):
            await scripted.json(
                MESSAGES, {**body, "messages": [*USER, {"role": "assistant", "content": blocks}, *following]}
            )
        output = (await scripted.json(RESPONSES, {**body, "input": USER, "tools": TOOLS}))["output"]
        await scripted.json(RESPONSES, {**body, "input": [*USER, *output, *USER]})


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"text": "half a sente', '{"text": "half a sente"}'), ("", "{}"), ("[1]", '{"arguments": "[1]"}')],
)
async def test_arguments_in_a_history_need_not_be_whole(scripted, arguments, shown):
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    assert f'"arguments": {shown}}}' in await rendered(scripted, messages=[{"role": "assistant", "tool_calls": [call]}])


async def test_every_form_of_openais_messages_is_taken(scripted):
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "one"}}
    messages = [
        {"role": "assistant", "refusal": "two", "tool_calls": [custom]},
        {"role": "assistant", "function_call": {"name": "three", "arguments": "{}"}},
        {"role": "function", "name": "three", "content": "four"},
        {"role": "system", "content": "five"},
    ]
    prompt = await rendered(scripted, messages=messages)
    assert all(word in prompt for word in ("one", "two", "three", "four", "five"))


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "tool_reference", "tool_name": "a"}, '{"type":"tool_reference","tool_name":"a"}'),
        ({"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}, "a\nb"),
        ({"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "b"}]}}, "b"),
        ({"type": "search_result", "title": "a", "source": "b", "content": [{"type": "text", "text": "c"}]}, "a\nb\nc"),
        ({"type": "web_search_tool_result", "content": []}, '{"type":"web_search_tool_result","content":[]}'),
    ],
)
async def test_every_block_with_a_text_form_is_taken(scripted, block, text):
    async def count(content, **more):
        result = {"type": "tool_result", "tool_use_id": "c", "content": content, **more}
        return await counted(scripted, messages=[{"role": "user", "content": [result]}])

    assert await count([block]) == await count(text)
    assert await count([block], status="failed") == await count(f"Error: {text}")


async def test_a_changing_header_stays_out_of_the_prompt(scripted):
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=0a1b2;"}
    system = [header, {"type": "text", "text": "Be brief."}]
    assert await counted(scripted, system=system, messages=USER) == await counted(
        scripted, system="Be brief.", messages=USER
    )
    assert (
        await rendered(scripted, messages=[{"role": "system", "content": [header]}, *USER])
        == "<s>user: Hi<|end|>assistant:"
    )


async def test_anthropics_max_tokens_may_exceed_the_context(strict):
    body = body_of("story", max_tokens=10**6, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert (await strict.json(MESSAGES, body))["stop_reason"] == "end_turn"
    room = POOL - await counted(strict, **body)
    reply = await strict.json(MESSAGES, {**body, "messages": [{"role": "user", "content": "a" * room}]})
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("Once upon", "model_context_window_exceeded")


async def test_an_abort_reads_as_in_sglang_except_in_anthropics_closed_list_of_reasons(scripted):
    endless = body_of("story", max_tokens=60_000, ignore_eos=True, rid="victim")
    for path, ending in ((CHAT, '"finish_reason":"abort"'), (MESSAGES, '"max_tokens"')):
        reply = await scripted.open_stream(endless, path)
        await scripted.send("/abort_request", {"rid": "victim"})
        assert ending in await reply.text()
        await scripted.until_load(0)


async def test_allowed_and_custom_tools_in_a_chat(scripted):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert (await chat(scripted, "story", tools=TOOLS, tool_choice=allowed))[2] == [["clock", "{}"]]
    reply = await scripted.json(CHAT, body_of("calls", tools=[{"type": "custom", "custom": {"name": "weather"}}]))
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"] == {"name": "weather", "input": "Oslo"}


@pytest.mark.parametrize("pattern", ['Lima "[1-3]"|Rome', r'^(Lima "\d"|Rome)$'])
async def test_a_custom_tools_regex_binds_its_input(scripted, pattern):
    def body(syntax, definition):
        text_format = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        tools = [{"type": "custom", "custom": {"name": "weather", "format": text_format}}]
        return body_of("calls", tools=tools, logit_bias={TOKENIZER.token_to_id("L"): 1})

    async def tool_input(*grammar):
        reply = await scripted.json(CHAT, body(*grammar))
        return reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"]

    assert re.fullmatch(r'Lima "\d"', await tool_input("regex", pattern))
    assert await tool_input("lark", 'start: "Lima"') == "Oslo"  # It is only shown to the model.
    assert "regex" in await scripted.refusal(CHAT, body("regex", "a(?=b)"))
    assert "syntax" in await scripted.refusal(CHAT, body("peg", "a"))


async def test_only_hosted_tools_are_dropped(scripted):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert await counted(scripted, messages=USER, tools=[search]) == await counted(scripted, messages=USER)
    forced = body_of("story", tools=[search], tool_choice={"type": "tool", "name": "web_search"})
    assert "hosted" in await scripted.refusal(MESSAGES, forced)
    for path, kind in ((MESSAGES, "bash_20250124"), (RESPONSES, "local_shell")):
        assert kind in await scripted.refusal(path, body_of("story", input="Hi", tools=[{"type": kind, "name": "sh"}]))


async def test_a_strict_tool_binds_a_call_that_the_model_chose(scripted):
    schema = {"type": "object", "properties": {"town": {"const": "Lima"}}, "required": ["town"]}
    function = {"name": "weather", "parameters": schema}
    _, _, calls, _ = await chat(scripted, "calls", tools=[{"function": {**function, "strict": True}}])
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("weather", {"town": "Lima"})]
    reply = await scripted.json(
        MESSAGES, body_of("calls", tools=[{"name": "weather", "input_schema": schema, "strict": True}])
    )
    assert reply["content"][1]["input"] == {"town": "Lima"}


async def test_a_schema_is_loosened_unless_it_is_strict(scripted):
    unique = {"type": "array", "items": {"const": 1}, "minItems": 1, "uniqueItems": True}
    schema = {"type": "object", "properties": {"a": unique}, "required": ["a"]}
    loose = {"type": "json_schema", "json_schema": {"schema": schema}}
    for response_format in (loose, {"type": "json_object", "value": schema}):
        assert json.loads((await chat(scripted, "story", response_format=response_format))[1]) == {"a": [1]}
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    assert "uniqueItems" in await scripted.refusal(CHAT, body_of("story", response_format=strict))


@pytest.mark.parametrize(
    ("script", "fields", "reasoning", "content"),
    [
        ("think", {"stop": ["me", "two"]}, "Let me see.", "Forty-"),
        ("think", {"stop": "\n"}, "Let me see.", "Forty-two."),
        ("think", {"stop_regex": "[et]"}, "Let me see.", "For"),
        ("think", {"stop": "</think>"}, "Let me see.", ""),
        ("story", {"stop": "time"}, None, "Once upon a "),
        ("story", {"stop": "O"}, None, ""),
    ],
)
async def test_stops_bind_the_answer(scripted, script, fields, reasoning, content):
    assert await chat(scripted, script, **fields) == (reasoning, content, [], "stop")


async def test_a_stop_may_spell_a_special_token(scripted):
    assert await scripted.text(prompt="<other>", stop="<|end|>", ignore_eos=True) == ("Bye", "stop")


async def test_thinking_budgets(scripted):
    for budget, reasoning in ((0, None), (1, "Let me")):
        reply = await chat(scripted, "think", thinking_token_budget=budget, regex="Yes")
        assert reply == (reasoning, "Yes", [], "stop")
        assert (await chat(scripted, "think", thinking_token_budget=budget))[0] == reasoning
    assert await chat(scripted, "think", thinking_token_budget=9) == ("Let me see.", "Forty-two.", [], "stop")
    assert await chat(scripted, "story", thinking_token_budget=0) == (None, STORY, [], "stop")
    reply = await scripted.json(
        MESSAGES, body_of("think", thinking={"type": "enabled", "budget_tokens": 1}, regex="Yes")
    )
    assert [block.get("thinking", block.get("text")) for block in reply["content"]] == ["Let me", "Yes"]


async def test_logprobs_list_the_sampled_token_and_may_name_tokens_by_id(scripted):
    body = {"prompt": "<story>", "max_tokens": 1, "logprobs": 0}
    assert list((await scripted.complete(**body))["choices"][0]["logprobs"]["top_logprobs"][0]) == ["Once"]
    name = f"token_id:{TOKENIZER.token_to_id('Once')}"
    assert (await scripted.complete(**body, return_tokens_as_token_ids=True))["choices"][0]["logprobs"]["tokens"] == [
        name
    ]
    reply = await scripted.json(CHAT, body_of("story", logprobs=True, return_tokens_as_token_ids=True))
    assert reply["choices"][0]["logprobs"]["content"][0]["token"] == name


async def test_best_of_returns_the_likeliest_samples_of_each_prompt(tiny):
    body = {"prompt": ["Hi", "Bye"], "temperature": 1, "seed": 0, "max_tokens": 4}
    every, best = await tiny.complete(**body, n=5, logprobs=0), await tiny.complete(**body, n=2, best_of=5)
    ranked = sorted(every["choices"], key=lambda c: (c["index"] // 5, -fmean(c["logprobs"]["token_logprobs"])))
    expected = [(index, choice["text"], None) for index, choice in enumerate(ranked[:2] + ranked[5:7])]
    assert [(choice["index"], choice["text"], choice["logprobs"]) for choice in best["choices"]] == expected
    assert best["usage"] == every["usage"]


@pytest.mark.parametrize(
    "fields", [{"allowed_token_ids": [0]}, {"thinking_token_budget": 0}, {"best_of": 2, "stream": True}]
)
async def test_a_field_that_cannot_be_honoured_is_refused(scripted, fields):
    assert next(iter(fields)) in await scripted.refusal("/v1/completions", {"prompt": "Hi", **fields})
