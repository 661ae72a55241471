"""Each template is given the form of tools and tool calls that it can render."""

import pytest
from transformers import PreTrainedTokenizerFast

from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import read_chat
from aserve.tokenization.chat_template import ChatTemplate
from tests.api.models import TOKENIZER

USER = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
HISTORY = [*USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}]


@pytest.mark.parametrize(
    "body",
    [
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}",
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls or [] %}{{ '' + c.function.arguments }}{% endfor %}",
        "{% if m.content is none %}{{ '' + m.tool_calls[0].function.arguments }}{% endif %}",
        "{{ m.content }}",
    ],
)
def test_each_template_gets_calls_and_tools_in_a_form_that_it_shows(body):
    text = "{{ messages[0].content }}{% for m in messages[1:] %}" + body + "{% endfor %}"
    template = ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=TOKENIZER), text)
    prompt = template.render(read_chat(Fields({"messages": HISTORY, "tools": TOOLS}))[0])
    assert prompt.count(CALL["function"]["arguments"]) == 1
    assert "- clock" in prompt
