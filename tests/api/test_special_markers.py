"""Formats whose markers are special tokens, through a server that has only the template to go by."""

import logging

import pytest

from tests.api.models import save_scripted_model
from tests.api.serving import serving
from tests.api.test_chat import TOOLS, chat

# Each reply goes on past the token that hands the turn to the tool, which no config lists as an EOS.
REPLIES = {
    "gpt-oss": [
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        *("<|channel|>", "commentary to=functions.weather", "<|message|>", '{"city":"Oslo"}', "<|call|>", "Beyond"),
    ],
    "gemma4": [
        *("<|channel>", "thought\nHm.", "<channel|>"),
        *("<|tool_call>", 'call:weather{city:<|"|>Oslo', '<|"|>', "}<tool_call|>", "<|tool_response>", "Beyond"),
    ],
}
TEMPLATE = "{# %s #}{{ tools }}<go>"
SIGNS = {"gpt-oss": "<|channel|>final<|message|>", "gemma4": "<|tool_call>call:<channel|>"}


@pytest.mark.parametrize("name", REPLIES)
async def test_reasoning_and_calls_need_no_flag(tmp_path, caplog, name):
    # A script's name, in angle brackets, becomes a special token.
    special = {piece[1:-1]: [] for piece in REPLIES[name] if piece.startswith("<") and piece.endswith(">")}
    save_scripted_model(tmp_path, {"go": REPLIES[name], **special})
    caplog.set_level(logging.INFO, "aserve")
    async with serving(tmp_path, chat_template=TEMPLATE % SIGNS[name]) as client:
        assert await chat(client, "go", tools=TOOLS) == ("Hm.", None, [["weather", '{"city":"Oslo"}']], "tool_calls")
    assert f"Tool-call parser: {name}. Reasoning parser: {name}." in caplog.messages
