"""`aserve.Engine`: generation without HTTP."""

import asyncio
import contextlib
import gc
import shutil
import threading

import numpy as np
import pytest
from pytest import approx

import aserve
from aserve.engine.runner import ModelRunner
from aserve.tokenization.chat_template import ChatTemplate
from tests.api.gate import Gate
from tests.api.models import EOS, STORY, TOKENIZER, script_ids
from tests.api.serving import eventually, small
from tests.tiny import oracle_logprobs

pytest_plugins = ["tests.api.fixtures"]

USER = [{"role": "user", "content": "Hi"}]
ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture
async def engine(scripted_folder):
    async with aserve.Engine(scripted_folder, **small({})) as engine:
        yield engine


def live_parts():
    gc.collect()
    runners = sum(type(thing) is ModelRunner for thing in gc.get_objects())
    return runners, sum(thread.name == "aserve-engine" for thread in threading.enumerate())


async def test_text_or_ids_whole_or_streamed(engine):
    ids = TOKENIZER.encode("<story>").ids
    for completion in await asyncio.gather(*map(engine.generate, ["<story>", ids, tuple(ids), np.array(ids)])):
        assert (completion.text, completion.token_ids) == (STORY, [*script_ids("story"), EOS])
        assert (completion.finish_reason, completion.prompt_tokens) == ("stop", 2)
    parts = [part async for part in engine.stream("<story>", stop="time")]
    assert "".join(part.text for part in parts) == "Once upon a "
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]


async def test_chats(engine):
    thought = await engine.chat(USER, chat_template_kwargs={"cue": "ponder"})
    assert (thought.reasoning, thought.text) == ("Let me see.", "Forty-two.")
    tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
    parts = [part async for part in engine.stream_chat(USER, tools=tools, chat_template_kwargs={"cue": "calls"})]
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    assert (calls, parts[-1].finish_reason) == ([("weather", '{"city": "Oslo"}'), ("clock", "{}")], "tool_calls")


async def test_logprobs(random_folder, oracle):
    async with aserve.Engine(model=random_folder, **small({})) as engine:
        completion = await engine.generate([5, 6, 7], max_tokens=3, prompt_logprobs=True, top_logprobs=2, **ENDLESS)
    rows = oracle_logprobs(oracle, [5, 6, 7, *completion.token_ids])[:-1]
    for row, entry in zip(rows, completion.prompt_logprobs + completion.logprobs, strict=True):
        assert entry.logprob == approx(row[entry.token_id].item(), abs=1e-4)
        assert list(entry.top) == row.topk(2).indices.tolist()


async def test_bad_calls_raise(engine):
    for prompt, options, cause in (
        ("Hi", {"temprature": 1}, "temprature"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"n": 2}, "n must be 1"),
        ("\ud800", {}, "surrogate"),
        (["a", "b"], {}, "one prompt, not a list.*aserve.LLM.generate"),
        ([[5], [6]], {}, "one prompt, not a list"),
        (np.array([[5], [6]]), {}, "one prompt, not a list"),
        ([5, "a"], {}, "token id"),
        (None, {}, "prompt"),
        ("Hi", {"logit_bias": {5: -np.inf}}, "logit_bias.5"),
    ):
        with pytest.raises(aserve.RequestError, match=cause):
            await engine.generate(prompt, **options)
    with pytest.raises(aserve.RequestError, match=r"one conversation, not a list.*aserve\.LLM\.chat"):
        await engine.chat([USER, USER])
    with pytest.raises(aserve.RequestError, match="temprature"):
        engine.stream_chat(USER, temprature=1)


async def test_a_slow_chat_template_holds_up_no_other_call(engine, monkeypatch):
    async def streamed():
        return await anext(engine.stream_chat(USER, chat_template_kwargs={"cue": "other"}))

    for call in (engine.chat(USER, chat_template_kwargs={"cue": "other"}), streamed()):
        gate = Gate(monkeypatch, ChatTemplate, "render")
        chat = asyncio.create_task(call)
        await gate.reached()
        assert (await engine.generate("<story>", temperature=0)).text == STORY
        assert not chat.done()
        gate.open()
        assert (await chat).text == "Bye"


def test_a_second_event_loop_is_told_why_it_cannot_be_served_and_can_still_close(scripted_folder):
    before = live_parts()
    engine = aserve.Engine(scripted_folder, **small({}))
    asyncio.run(engine.start())

    async def stream():
        return await anext(engine.stream_chat(USER))

    for call in (engine.generate("Hi"), engine.chat(USER), stream(), engine.flush_cache(), engine.wait_closed()):
        with pytest.raises(aserve.EngineError, match=r"event loop that started it.*aserve\.LLM"):
            asyncio.run(call)
    for _ in range(2):
        asyncio.run(engine.close())
    assert live_parts() == before


async def test_a_slow_reader_gets_larger_parts_and_misses_nothing(engine):
    async with contextlib.aclosing(engine.stream("<story>", max_tokens=50, **ENDLESS)) as stream:
        first = await anext(stream)
        await eventually(engine.flush_cache)
        rest = [part async for part in stream]
    assert len(rest) <= 1
    assert sum(len(part.token_ids) for part in [first, *rest]) == 50


async def test_cancelling_or_closing_aborts(engine):
    call = asyncio.create_task(engine.generate("Hi", **ENDLESS))
    async with contextlib.aclosing(engine.stream("Hi", **ENDLESS)) as stream:
        await anext(stream)
        assert not await engine.flush_cache()
    call.cancel()
    await eventually(engine.flush_cache)


async def test_the_cache_can_be_flushed_as_soon_as_a_stream_is_closed(engine):
    async with contextlib.aclosing(engine.stream("Hi", **ENDLESS)) as stream:
        await anext(stream)
    assert await engine.flush_cache()


async def test_closing_fails_live_calls_and_frees_everything(scripted_folder):
    before = live_parts()
    engine = aserve.Engine(scripted_folder, **small({}))
    with pytest.raises(aserve.EngineError, match="not been started"):
        await engine.generate("Hi")
    async with engine:
        assert live_parts() == (before[0] + 1, before[1] + 1)
        call = asyncio.create_task(engine.generate("Hi", **ENDLESS))
        await engine.generate("Hi")
    assert live_parts() == before
    for attempt in (call, engine.generate("Hi")):
        with pytest.raises(aserve.EngineError, match="shut down"):
            await attempt
    await engine.close()
    await engine.wait_closed()


async def test_a_start_that_fails_or_is_cancelled_leaves_nothing(scripted_folder, tmp_path):
    before = live_parts()
    for lost, cause in (("tokenizer*", "--skip-tokenizer-init"), ("*.safetensors", "weight")):
        folder = shutil.copytree(scripted_folder, tmp_path / lost.strip("*."), ignore=shutil.ignore_patterns(lost))
        with pytest.raises(aserve.StartError, match=cause):
            await aserve.Engine(folder, **small({})).start()
    starting = asyncio.create_task(aserve.Engine(scripted_folder, **small({})).start())
    while live_parts()[1] == before[1]:
        await asyncio.sleep(0)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert live_parts() == before
