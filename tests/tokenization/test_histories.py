"""Any history that an API allows renders on every family's template, and loses no word."""

import copy
import random
from functools import cache

import pytest
from transformers import PreTrainedTokenizerFast

from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import read_chat
from aserve.api.replies.parsers import ReplyFormat
from aserve.tokenization.chat_template import ChatTemplate
from tests.api.models import TOKENIZER
from tests.tokenization.templates import TEMPLATES, random_chat

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@cache
def template_of(text):
    return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, bos_token="<s>", eos_token="</s>"), text)


def render(text, body):
    reply_format, (conversation, _) = ReplyFormat.choose(text), read_chat(Fields(body))
    before = copy.deepcopy(conversation)
    prompt = template_of(text).render(conversation, reply_format.tool_format.example(), reply_format.has_plain_calls)
    assert conversation == before
    return prompt


def calls(*ids, **more):
    made = [{"id": i, "function": {"name": f"tool_{i}", "arguments": "{}"}} for i in ids]
    return {"role": "assistant", "tool_calls": made, **more}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"result_{call_id}"}


@pytest.mark.parametrize("family", TEMPLATES)
def test_no_history_is_refused_and_no_word_is_dropped(family):
    rng = random.Random(0)
    for _ in range(300):
        body, words = random_chat(rng)
        prompt = render(TEMPLATES[family], body)
        assert [word for word in words if word not in prompt] == [], body


def test_a_lenient_template_gets_the_messages_as_they_are():
    text = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    roles = ["assistant", "system", "user", "user", "assistant", "assistant", "system"]
    assert render(text, {"messages": [{"role": r, "content": "a"} for r in roles]}) == "".join(f"{r}:a " for r in roles)


def test_a_developer_message_keeps_its_role_only_where_the_template_shows_it():
    messages = [{"role": "developer", "content": "Be brief."}, USER]
    for condition, role in (("m.role != 'developer'", "system"), ("m.role == 'developer' or m.content", "developer")):
        text = "{% for m in messages if " + condition + " %}{{ m.role }}:{{ m.content }}{% endfor %}"
        assert render(text, {"messages": messages}) == f"{role}:Be brief.user:Hi"


def test_a_later_turn_extends_the_prompt():
    messages = [{"role": "system", "content": "Be brief."}, USER, calls("a"), result("a")]
    later = [*messages, {"role": "system", "content": "Hurry."}]
    first, second = (render(TEMPLATES["qwen3.5"], {"messages": m, "tools": TOOLS}) for m in (messages, later))
    assert second.startswith(first)


def test_each_result_follows_its_own_call():
    prompt = render(TEMPLATES["gpt-oss"], {"messages": [USER, calls("a", "b", "c"), result("c"), result("a")]})
    assert "tool_a: result_a" in prompt and "tool_c: result_c" in prompt


def test_words_beside_a_call_come_before_its_result_and_leave_the_turn_open():
    prompt = render(TEMPLATES["gemma4"], {"messages": [USER, calls("a", content="Wait."), result("a")], "tools": TOOLS})
    assert prompt.endswith("result_a") and prompt.index("Wait.") < prompt.index("<|tool_call>")


def test_reasoning_reaches_the_template_under_its_own_name():
    assert "Hm." in render(TEMPLATES["gpt-oss"], {"messages": [USER, calls("a", reasoning="Hm."), result("a")]})


def test_listed_tools_come_with_the_format_that_is_parsed():
    text = TEMPLATES["deepseek-r1"]
    prompt = render(text, {"messages": [USER], "tools": TOOLS})
    assert "- clock" in prompt and ReplyFormat.choose(text).tool_format.example() in prompt


def test_a_templates_own_tool_section_is_used():
    prompt = render(TEMPLATES["qwen3.5"], {"messages": [USER], "tools": TOOLS})
    assert prompt.startswith('[{"type": "function"') and "You can call" not in prompt
    assert render(TEMPLATES["gpt-oss"], {"messages": [USER], "tools": TOOLS}) == "clock // Hi"


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    for asked, known in (("minimal", "low"), ("max", "xhigh")):
        assert render(TEMPLATES["qwen3.5"], {"messages": [USER], "reasoning_effort": asked}).endswith(known)


def test_of_two_efforts_that_are_as_near_the_higher_is_taken():
    text = "{{ raise_exception('?') if reasoning_effort not in ('low', 'medium', 'xhigh') }}{{ reasoning_effort }}"
    assert render(text, {"messages": [USER], "reasoning_effort": "high"}) == "xhigh"


def test_gpt_oss_gets_only_the_efforts_that_it_was_trained_on():
    text = TEMPLATES["gpt-oss"] + " Reasoning: {{ reasoning_effort }}"
    for asked, known in {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high", "max": "high"}.items():
        assert render(text, {"messages": [USER], "reasoning_effort": asked}).endswith(f"Reasoning: {known}")
