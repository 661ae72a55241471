"""/v1/responses, mostly through OpenAI's own client."""

import json
import re

import pytest

from tests.api.models import STORY, cue
from tests.api.serving import POOL, serving
from tests.api.test_official_clients import Place, openai

PATH = "/v1/responses"
FUNCTIONS = [{"name": name, "description": "Ask.", "parameters": {"type": "object"}} for name in ("weather", "clock")]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


def body_of(script, **more):
    return {"model": "any", "input": "Hi", "chat_template_kwargs": {"cue": cue(script)}, "top_k": 1, **more}


def reciting(script, **more):
    return {"model": "any", "input": "Hi", "extra_body": body_of(script) | {"input": more.get("input", "Hi")}, **more}


async def events_of(client, body):
    status, text = await client.send(PATH, {**body, "stream": True})
    assert status == 200, text
    named = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    events = [json.loads(data) for _, data in named]
    assert [(event["type"], event["sequence_number"]) for event in events] == [(n, i) for i, (n, _) in enumerate(named)]
    return events


async def output_of(client, script, **more):
    """The output without its ids, once the stream has proved valid and the same as the whole reply."""
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    whole, events = await client.json(PATH, body_of(script, **more)), await events_of(client, body_of(script, **more))
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["type"] for event in (*events[:2], events[-1])] == [
        f"response.{name}" for name in ("created", "in_progress", whole["status"])
    ]
    streamed = events[-1]["response"]["output"]
    for index, item in enumerate(streamed):
        added, *body, done = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in body if event["item_id"] == item["id"]) == text
    first, second = ([{k: v for k, v in i.items() if "id" not in k} for i in o] for o in (whole["output"], streamed))
    assert first == second
    return first


async def test_streamed_and_whole_alike(scripted):
    thought, answer = await output_of(scripted, "think")
    assert (thought["content"][0]["text"], answer["content"][0]["text"]) == ("Let me see.", "Forty-two.")
    _, *calls = await output_of(scripted, "calls", tools=TOOLS)
    assert [(call["name"], call["arguments"]) for call in calls] == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
    _, cut = await output_of(scripted, "calls", tools=TOOLS, max_output_tokens=3)
    assert (cut["arguments"], cut["status"]) == ('{"ci', "incomplete")
    (_, empty) = await output_of(scripted, "think", stop="Forty")
    assert empty["content"][0]["text"] == ""


async def test_custom_namespaced_and_hosted_tools(scripted):
    tools = [{"type": "web_search"}, {"type": "custom", "name": "weather"}]
    _, custom, _ = await output_of(scripted, "calls", tools=tools)
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "Oslo")
    space = {"type": "namespace", "name": "time", "description": "Clocks.", "tools": [{**TOOLS[1], "parameters": None}]}
    (call,) = await output_of(scripted, "story", tools=[space], tool_choice="required")
    assert (call["namespace"], call["name"]) == ("time", "clock")
    for choice in (
        "required",
        {"type": "file_search"},
        {"type": "allowed_tools", "mode": "required", "tools": tools[:1]},
    ):
        (message,) = await output_of(scripted, "story", tools=tools[:1], tool_choice=choice)
        assert message["content"][0]["text"] == STORY


async def test_the_prompt_is_the_chat_routes(scripted):
    """The cache can serve the second request only if both have the same tokens."""
    first = await scripted.json(PATH, body_of("calls", tools=TOOLS, input="The same prompt", instructions="Forget me."))
    _, *calls = first["output"]
    results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "Snow"} for call in calls]
    made = [{"id": c["call_id"], "function": {"name": c["name"], "arguments": c["arguments"]}} for c in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "The same prompt"},
        {"role": "assistant", "content": "I will look.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": call["call_id"], "content": "Snow"} for call in calls),
    ]
    functions = [{"type": "function", "function": function} for function in FUNCTIONS]
    chat = await scripted.json("/v1/chat/completions", body_of("story", messages=messages, tools=functions))
    length = chat["usage"]["prompt_tokens"]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for history in (
        {"input": [messages[1], *first["output"], *results]},
        {"input": [messages[1], *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        usage = (await scripted.json(PATH, body_of("story", tools=TOOLS, instructions="Be brief.", **history)))["usage"]
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (
            length,
            (length - 1) // 16 * 16,
        )


def test_openais_helpers(gpt):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    forced = reciting("story", tools=tools, tool_choice={"type": "function", "name": "weather"})
    with gpt.responses.stream(**forced) as stream:
        streamed = stream.get_final_response()
    for response in (gpt.responses.parse(**forced), streamed):
        (call,) = response.output
        assert isinstance(call.parsed_arguments, Place)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
        assert (
            gpt.responses.create(**reciting("story", input=[result], previous_response_id=response.id)).output_text
            == STORY
        )
    assert isinstance(gpt.responses.parse(**reciting("story"), text_format=Place).output_parsed, Place)
    cut = gpt.responses.create(**reciting("story", max_output_tokens=2))
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "Once upon",
    )


def test_a_response_is_stored_for_its_own_key(gpt):
    response, other = gpt.responses.create(**reciting("think")), gpt.with_options(api_key="other")
    assert gpt.responses.retrieve(response.id) == response
    later = gpt.responses.create(**reciting("story", previous_response_id=response.id))
    for attempt in (
        lambda: other.responses.retrieve(response.id),
        lambda: other.responses.delete(response.id),
        lambda: other.responses.create(**reciting("story", previous_response_id=response.id)),
        lambda: other.responses.create(**reciting("story", input=[{"id": response.output[0].id}])),
        lambda: gpt.responses.retrieve(gpt.responses.create(**reciting("story", store=False)).id),
        lambda: gpt.responses.delete(response.id) or gpt.responses.retrieve(response.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    last = gpt.responses.create(**reciting("story", previous_response_id=later.id))
    assert last.usage.input_tokens > later.usage.input_tokens > response.usage.input_tokens


async def test_the_store_keeps_to_its_limit_and_templates_have_defaults(scripted_folder):
    settings = {"response_store_size": 5000, "default_chat_template_kwargs": '{"cue": "story"}'}
    async with serving(scripted_folder, **settings) as client:
        first, second = [await client.json(PATH, {"input": "a" * 1000, "top_k": 1}) for _ in range(2)]
        assert first["output"][0]["content"][0]["text"] == STORY
        assert await client.json(f"{PATH}/{first['id']}") == first
        third = await client.json(PATH, body_of("think", input="a" * 1000))
        assert third["output"][0]["type"] == "reasoning"
        assert not (await client.json(PATH, {"input": "a" * 5000, "max_output_tokens": 1}))["store"]
        assert [await client.status(f"{PATH}/{r['id']}") for r in (first, second, third)] == [200, 404, 200]


async def test_truncation_drops_the_oldest_turns_and_keeps_the_task(strict):
    async def input_tokens(items, **more):
        body = body_of("story", input=items, instructions="Be brief.", max_output_tokens=1, **more)
        return (await strict.json(PATH, body))["usage"]["input_tokens"]

    def exchange(size):
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": "a" * size}]

    earlier, task = ({"role": "user", "content": text} for text in ("Hi", "Read the files."))
    fitting = [task, *exchange(20), *exchange(300)]
    too_long = [earlier, task, *exchange(POOL), *fitting[1:]]
    assert await input_tokens(too_long, truncation="auto") == await input_tokens(fitting)
    assert await input_tokens([earlier, *fitting], truncation="auto") == await input_tokens([earlier, *fitting])
    assert "tokens" in await strict.refusal(PATH, body_of("story", input=too_long))
    assert "tokens" in await strict.refusal(PATH, body_of("story", input=[task, *exchange(POOL)], truncation="auto"))
    no_room_to_answer = body_of("story", input=[task, *exchange(POOL * 7 // 8), *fitting[1:]], truncation="auto")
    usage = (await strict.json(PATH, {**no_room_to_answer, "instructions": "Be brief."}))["usage"]
    assert usage["input_tokens"] == await input_tokens(fitting)


async def test_a_failure_ends_the_stream_with_the_response(scripted, monkeypatch):
    monkeypatch.setattr("aserve.tokenization.detokenize.IncrementalDetokenizer.step", lambda *_: 1 / 0)
    events = await events_of(scripted, body_of("story"))
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert "could not be decoded" in events[-1]["response"]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input must hold"),
        ({"input": 5}, "input must be a list"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call"}]}, "input[0].name"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        *[({name: 2}, name) for name in ("background", "conversation", "prompt", "top_logprobs", "n", "truncation")],
    ],
)
async def test_bad_fields_are_named(scripted, fields, cause):
    assert cause in await scripted.refusal(PATH, body_of("story", **fields))
