"""OpenAI's and Anthropic's own clients, with their helpers."""

from typing import Literal

import pytest

from tests.api.models import STORY, TOKENIZER, cue, script_ids

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

USER = [{"role": "user", "content": "Hi"}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Nothing(pydantic.BaseModel):
    pass


def reciting(script, **more):
    extra = {"chat_template_kwargs": {"cue": cue(script)}, "top_k": 1}
    return {"model": "any", "messages": USER, "max_tokens": 200, "extra_body": extra, **more}


@pytest.fixture
def claude(scripted_url):
    with anthropic.Anthropic(base_url=scripted_url, api_key="unused", max_retries=0) as client:
        yield client


def test_openai_completions_models_and_errors(gpt):
    (model,) = gpt.models.list()
    assert gpt.models.retrieve(model.id).id == model.id
    assert gpt.completions.create(model=model.id, prompt="<story>").choices[0].text == STORY
    assert "".join(c.choices[0].text for c in gpt.completions.create(model="x", prompt="<story>", stream=True)) == STORY
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        gpt.completions.create(model="x", prompt="Hi", max_tokens=10**6, stream=True)


def test_openai_reasoning_whole_and_through_the_stream_helper(gpt):
    whole = gpt.chat.completions.create(**reciting("think", n=2, logprobs=True))
    with gpt.chat.completions.stream(**reciting("think", n=2, logprobs=True)) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        seen = [(c.message.reasoning_content, c.message.content, len(c.logprobs.content)) for c in reply.choices]
        assert seen == [("Let me see.", "Forty-two.", 8)] * 2


def test_openai_tool_helpers_and_a_second_turn(gpt):
    tools = [openai.pydantic_function_tool(Place, name="weather"), openai.pydantic_function_tool(Nothing, name="clock")]
    # The strict tools' grammar takes the model off its script. The bias just beats EOS, and so begins the second call;
    # the penalty then keeps it from beginning a third.
    bias = {script_ids("calls")[4]: 40, TOKENIZER.token_to_id("O"): 1}
    request = reciting("calls", tools=tools, logit_bias=bias, presence_penalty=2)
    whole = gpt.chat.completions.parse(**request)
    with gpt.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert [call.function.parsed_arguments for call in choice.message.tool_calls] == [Place(city="Oslo"), Nothing()]
        assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    message = whole.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in message.tool_calls]
    answer = gpt.chat.completions.create(**reciting("story", tools=tools, messages=[*USER, message, *results]))
    assert answer.choices[0].message.content == STORY


def test_openai_parse_helper(gpt):
    assert isinstance(
        gpt.chat.completions.parse(**reciting("story"), response_format=Place).choices[0].message.parsed, Place
    )
    as_object = gpt.chat.completions.create(**reciting("story"), response_format={"type": "json_object"})
    assert as_object.choices[0].message.content.startswith("{")


def both_ways(claude, **request):
    with claude.messages.stream(**request) as stream:
        return claude.messages.create(**request), stream.get_final_message()


def test_anthropic_text_and_stop_reasons(claude):
    for fields, expected in (
        ({}, (STORY, "end_turn", None, 8)),
        ({"max_tokens": 2}, ("Once upon", "max_tokens", None, 2)),
        ({"stop_sequences": ["time"]}, ("Once upon a ", "stop_sequence", "time", 4)),
    ):
        for reply in both_ways(claude, **reciting("story", **fields)):
            assert (
                reply.content[0].text,
                reply.stop_reason,
                reply.stop_sequence,
                reply.usage.output_tokens,
            ) == expected


def test_anthropic_thinking(claude):
    for reply in both_ways(claude, **reciting("think")):
        assert (reply.content[0].thinking, reply.content[1].text) == ("Let me see.", "Forty-two.")


def test_anthropic_tools_and_a_second_turn(claude):
    tools = [
        {"name": "weather", "input_schema": Place.model_json_schema()},
        {"name": "clock", "input_schema": {"type": "object", "properties": {}}},
    ]
    for reply in both_ways(claude, **reciting("calls", tools=tools)):
        text, *calls = reply.content
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"}), ("clock", {})]
        assert (text.text, reply.stop_reason) == ("I will look.", "tool_use")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Snow"} for call in calls]
    messages = [*USER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert claude.messages.create(**reciting("story", tools=tools, messages=messages)).content[0].text == STORY
    forced = claude.messages.create(**reciting("story", tools=tools, tool_choice={"type": "tool", "name": "weather"}))
    assert Place(**forced.content[0].input)


def test_anthropic_parse_helper(claude):
    assert isinstance(claude.messages.parse(**reciting("story"), output_format=Place).parsed_output, Place)


def test_anthropic_prefill_counting_and_errors(claude):
    messages = [*USER, {"role": "assistant", "content": "<story>"}]
    request = {"model": "any", "system": [{"type": "text", "text": "Be brief."}], "messages": messages}
    reply = claude.messages.create(**request, max_tokens=20)
    assert reply.content[0].text == STORY
    counted = claude.messages.count_tokens(**request).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image") as refusal:
        claude.messages.create(**reciting("story", messages=[{"role": "user", "content": [image]}]))
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
