"""Slow work runs in threads, and holds up neither the event loop nor other requests."""

import asyncio
import queue
import threading
import time

import pytest

from aserve.api.grammar import GrammarCompiler
from aserve.tokenization.chat_template import ChatTemplate
from aserve.tokenization.tokenizer import Tokenizer
from tests.api.gate import Gate
from tests.api.models import STORY, TOKENIZER
from tests.api.serving import (
    serving,
)


async def test_a_burst_of_new_grammars_may_outlast_the_time_for_one(scripted_folder, monkeypatch):
    compile_now = GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *arguments: time.sleep(0.25) or compile_now(*arguments))
    async with serving(scripted_folder, grammar_timeout=2) as client:
        words = [f"w{number}" for number in range(48)]
        replies = await asyncio.gather(*(client.text(prompt="<story>", regex=word) for word in words))
    assert replies == [(word, "stop") for word in words]


async def test_a_grammar_that_takes_too_long_fails_alone(scripted_folder, monkeypatch):
    gate = Gate(monkeypatch, GrammarCompiler, "compile", lambda compiler, spec: spec.text == "slow")
    async with serving(scripted_folder, grammar_timeout=1.5) as client:
        refusal = asyncio.create_task(client.refusal("/v1/completions", {"prompt": "<story>", "regex": "slow"}))
        await gate.reached()
        assert await client.text(prompt="<story>", regex="quick") == ("quick", "stop")
        assert "--grammar-timeout" in await refusal
        slow = {"prompt": "<story>", "regex": "slow"}
        await asyncio.gather(*(client.refusal("/v1/completions", slow) for _ in range(3)))  # Now no thread is free.
        assert "try again" in await client.refusal("/v1/completions", {**slow, "regex": "new"}, status=503)
        assert await client.text(prompt="<story>", regex="quick") == ("quick", "stop")
        gate.open()
        assert await client.text(prompt="<story>", regex="slow") == ("slow", "stop")


async def test_health_and_streams_go_on_while_a_long_prompt_is_tokenized(scripted, monkeypatch):
    gate = Gate(monkeypatch, Tokenizer, "encode")
    request = asyncio.create_task(scripted.complete(prompt="a" * 1000 + "<story>"))
    await gate.reached()
    assert await scripted.status("/health") == 200
    assert await scripted.text(prompt=TOKENIZER.encode("<story>").ids) == (STORY, "stop")
    gate.open()
    assert (await request)["choices"][0]["text"] == STORY


async def test_chats_go_on_while_many_huge_texts_are_tokenized_whole(scripted, monkeypatch):
    gate = Gate(monkeypatch, Tokenizer, "encode", when=lambda tokenizer, text, *rest: len(text) > 1000)
    counts = asyncio.gather(*(scripted.json("/tokenize", {"prompt": "a" * 70_000}) for _ in range(8)))
    await gate.reached()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"cue": "story"}, "top_k": 1}
    for _ in range(3):  # By the last, all the texts have arrived.
        reply = await asyncio.wait_for(scripted.json("/v1/chat/completions", chat), 60)
        assert reply["choices"][0]["message"]["content"] == STORY
    gate.open()
    assert [reply["count"] for reply in await counts] == [70_001] * 8


@pytest.mark.parametrize("size", [10, 100_000])
async def test_chats_go_on_while_larger_ones_take_all_their_threads(scripted, monkeypatch, size):
    def chat(chars):
        return {"messages": [{"role": "user", "content": "Hi"}], "padding": "a" * chars, "max_tokens": 1}

    gate = Gate(monkeypatch, ChatTemplate, "render", lambda template, given, *rest: "slow" in given.template_kwargs)
    slow = {**chat(2**20), "chat_template_kwargs": {"slow": True}}
    large = asyncio.gather(*(scripted.status("/v1/chat/completions", slow) for _ in range(6)))
    await gate.reached()
    for _ in range(3):  # By the last, all the large ones have arrived.
        assert await asyncio.wait_for(scripted.status("/v1/chat/completions", chat(size)), 60) == 200
    gate.open()
    assert await large == [200] * 6


async def test_a_template_stops_rendering_when_its_client_leaves(scripted_folder, monkeypatch):
    began, ended, render = threading.Event(), queue.SimpleQueue(), ChatTemplate.render

    def watched(*arguments):
        began.set()
        try:
            return render(*arguments)
        except BaseException as error:
            ended.put(type(error))
            raise

    monkeypatch.setattr(ChatTemplate, "render", watched)
    template = "{% for m in messages %}{% for n in messages %}{{ n.role[:0] }}{% endfor %}{{ m.content }}{% endfor %}"
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant")] * 4000  # Minutes of work.
    async with serving(scripted_folder, chat_template=template) as client:
        request = asyncio.create_task(client.send("/v1/chat/completions", {"messages": messages}))
        assert await asyncio.to_thread(began.wait, 60)
        request.cancel()
        assert await asyncio.to_thread(ended.get, timeout=60) is asyncio.CancelledError
