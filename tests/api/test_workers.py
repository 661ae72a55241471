"""Slow work runs in threads, and holds up neither the event loop nor other requests."""

import asyncio
import time

from aserve.api.grammar import GrammarCompiler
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
