"""What the template is given, and how replies divide into reasoning, content and calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.api.replies.parsers import ReplyFormat, Tool, ToolOptions
from tests.api.models import STORY, TOKENIZER, cue
from tests.api.replies.replies import parse
from tests.api.serving import serving

USER = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
HISTORY = [*USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}]


async def rendered(client, **body):
    ids = (await client.json("/tokenize", body))["tokens"]
    return TOKENIZER.decode(ids, skip_special_tokens=False)


async def chat(client, script, **body):
    """The reply's reasoning, content, calls and finish reason, once they have proved the same streamed and whole."""
    body = {"messages": USER, "chat_template_kwargs": {"cue": cue(script)}, "top_k": 1, "max_tokens": 99, **body}
    whole = await client.json("/v1/chat/completions", body)
    (choice,) = whole["choices"]
    message = choice["message"]
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message["tool_calls"] or []]

    *events, last = await client.events("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}})
    chunks = [event["choices"][0] for event in events]
    assert [chunk["delta"].get("role") for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
    for key in ("content", "reasoning_content", "reasoning"):
        assert "".join(chunk["delta"][key] or "" for chunk in chunks) == (message[key] or "")
    streamed = []
    for part in (part for chunk in chunks for part in chunk["delta"].get("tool_calls", [])):
        if part["id"]:
            streamed.append([part["function"]["name"], ""])
        streamed[part["index"]][1] += part["function"]["arguments"]
    assert streamed == calls
    assert last["usage"]["completion_tokens_details"] == whole["usage"]["completion_tokens_details"]
    return message["reasoning_content"], message["content"], calls, choice["finish_reason"]


async def test_plain_reply(scripted):
    assert await chat(scripted, "story") == (None, STORY, [], "stop")
    assert await chat(scripted, "story", max_completion_tokens=0) == (None, "", [], "length")


async def test_reasoning(scripted):
    for fields in ({}, {"stream_reasoning": False}):
        assert await chat(scripted, "think", **fields) == ("Let me see.", "Forty-two.", [], "stop")
        assert await chat(scripted, "think", max_tokens=2, **fields) == ("Let me", "", [], "length")
    _, content, _, _ = await chat(scripted, "think", separate_reasoning=False)
    assert content == "<think>\nLet me see.\n</think>\n\nForty-two."
    reply = await scripted.json("/v1/chat/completions", {"messages": USER, "chat_template_kwargs": {"cue": "ponder"}})
    assert reply["usage"]["reasoning_tokens"] == 5
    for fields in ({"reasoning_effort": "none"}, {"reasoning": {"effort": "none"}}):
        assert (await rendered(scripted, messages=USER, **fields)).endswith("<think></think>")


@pytest.mark.parametrize(("text", "count"), [("<ponder>", 5), ("<story>", 0), ("<story><think>", 1)])
async def test_generate_counts_reasoning_and_leaves_it_in_the_text(scripted, text, count):
    body = {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": 1 if count == 1 else 9}}
    whole, last = await scripted.json("/generate", body), (await scripted.events("/generate", body))[-1]
    assert whole["meta_info"]["reasoning_tokens"] == last["meta_info"]["reasoning_tokens"] == count
    assert whole["text"].startswith("<think>") == (text == "<ponder>")


async def test_a_grammar_binds_the_answer_after_the_reasoning(scripted):
    reasoning, content, _, _ = await chat(scripted, "think", regex="Forty-two[.]|no")
    assert (reasoning, content) == ("Let me see.", "Forty-two.")


async def test_tool_calls(scripted):
    calls = [["weather", '{"city": "Oslo"}'], ["clock", "{}"]]
    assert await chat(scripted, "calls", tools=TOOLS) == (None, "I will look.", calls, "tool_calls")
    assert (await chat(scripted, "calls", tools=TOOLS, parallel_tool_calls=False))[2] == calls[:1]
    assert (await chat(scripted, "calls", tools=TOOLS, max_tokens=3))[2:] == ([["weather", '{"ci']], "length")
    _, content, calls, reason = await chat(scripted, "calls", tools=TOOLS, tool_choice="none")
    assert ("<tool_call>" in content, calls, reason) == (True, [], "stop")


async def test_forced_calls(scripted):
    named = {"type": "function", "function": {"name": "clock"}}
    assert await chat(scripted, "story", tools=TOOLS, tool_choice=named) == (
        None,
        None,
        [["clock", "{}"]],
        "tool_calls",
    )
    _, _, calls, reason = await chat(scripted, "story", tools=TOOLS, tool_choice="required")
    assert (len(calls), reason) == (1, "tool_calls")


async def test_messages_are_normalised_and_nothing_is_dropped(scripted):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    messages = [{"role": "developer", "content": parts}, *HISTORY, {"role": "tool", "content": "Snow"}]
    assert await rendered(scripted, messages=messages) == (
        "<s>system: Be\nbrief<|end|>user: Hi<|end|>"
        'assistant: <tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call><|end|>'
        "tool: Snow<|end|>assistant:"
    )
    begun = [*USER, {"role": "assistant", "content": "Well"}]
    assert (await rendered(scripted, messages=begun, continue_final_message=True)).endswith("assistant: Well")
    assert await rendered(scripted, messages=USER, add_generation_prompt=False) == "<s>user: Hi<|end|>"


async def test_a_model_without_a_call_format_is_asked_for_json(scripted_folder):
    only_two_roles = """{% for m in messages if m.role in ('user', 'assistant') %}
        {{- raise_exception('Roles must alternate') if (m.role == 'user') != loop.index % 2 }}[{{ m.content }}]
        {%- endfor %}<{{ cue }}>"""
    history = [*HISTORY, {"role": "tool", "content": "Snow"}, {"role": "tool", "content": None}, *USER]
    async with serving(scripted_folder, chat_template=only_two_roles) as client:
        prompt = await rendered(client, messages=history, tools=TOOLS)
        assert "- clock" in prompt and "To call one, reply with only JSON" in prompt
        assert '[{"name": "weather", "arguments": {"city": "Tromsø"}}][Function result: Snow' in prompt
        assert await chat(client, "story", tools=TOOLS, messages=history) == (None, STORY, [], "stop")
        assert (await chat(client, "calls", tools=TOOLS))[2] == [["weather", '{"city": "Oslo"}'], ["clock", "{}"]]


@settings(deadline=None, max_examples=50)
@given(
    form=st.sampled_from(["%s", " [%s]", "```json\n%s\n```", "<tool_call>[%s]</tool_call>"]),
    name=st.sampled_from(["clock", "unknown"]),
    cuts=st.sets(st.integers(0, 70)),
)
def test_plain_calls_are_read_however_they_are_wrapped_and_split(form, name, cuts):
    text = form % json.dumps({"name": name, "arguments": {"zone": 1}})
    pieces = [text[start:end] for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
    use = ToolOptions([Tool("clock")])
    is_call = name == "clock" or "<tool_call>" in form
    expected = ("", "", [(name, '{"zone": 1}')]) if is_call else ("", text, [])
    assert parse(ReplyFormat.choose("").for_request("", use), pieces) == expected
    assert parse(ReplyFormat.choose("", "none").for_request("", use), pieces) == ("", text, [])
