"""The memory that requests hold."""

import asyncio
import tracemalloc

import pytest

from aserve.api.budgets import BYTES_PER_LOGPROB, RequestMemory
from aserve.settings import Settings
from tests.api.models import STORY
from tests.api.serving import ENDLESS, Client, eventually, parse_events, serving_in_thread

MIB = 2**20
PATH = "/v1/completions"
USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def frugal_url(scripted_folder):
    with serving_in_thread(scripted_folder, request_memory_size=16 * MIB) as url:
        yield url


@pytest.fixture
async def frugal(frugal_url):
    """A client of a server with 16 MiB for requests. Afterwards all of that must be free."""
    async with Client(frugal_url) as client:
        yield client
        await client.until_memory_is_free()


def test_the_default_is_a_quarter_of_a_cap_on_memory(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (512 * MIB, -1))
    assert RequestMemory(Settings(model="m")).size == 128 * MIB


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "Hi", "ignored": "a" * 2 * MIB}, "its body"),
        ({"prompt": "Hi", "n": 4096}, "its samples"),
        ({"prompt": [5] * 40_000, "n": 8, "echo": True}, "the prompts that its reply repeats"),
        ({"prompt": [5] * 40_000, "n": 8, "return_token_ids": True}, "the prompts that its reply repeats"),
        ({"prompt": [5] * 4000, "echo": True, "logprobs": 20}, "its prompt logprobs"),
        ({"prompt": "Hi", "max_tokens": 4000, "logprobs": 20}, "its output logprobs"),
    ],
    ids=range(6),
)
async def test_what_exceeds_half_of_the_memory_is_refused_by_name(frugal, body, cause):
    assert f"with {cause}, and one may hold 8 MiB" in await frugal.refusal(PATH, body)


async def test_an_unstated_max_tokens_shrinks_to_the_logprobs_that_fit(frugal):
    body = {"messages": USER, "logprobs": True, "top_logprobs": 256, "ignore_eos": True}
    (choice,) = (await frugal.json("/v1/chat/completions", body))["choices"]
    assert choice["finish_reason"] == "length"
    assert 100 < len(choice["logprobs"]["content"]) < 200


async def test_large_requests_leave_memory_for_small_ones_and_return_it_when_their_clients_leave(frugal):
    large = {**ENDLESS, "ignored": "a" * 900_000}
    streams = [await frugal.open_stream(large) for _ in range(2)]
    assert "--request-memory-size" in await frugal.refusal(PATH, {**ENDLESS, "ignored": "a" * 150_000}, status=503)
    assert await frugal.text(prompt="<story>") == (STORY, "stop")
    for stream in streams:
        stream.close()
    await frugal.until_memory_is_free()
    assert await frugal.status(PATH, {**large, "max_tokens": 1}) == 200


async def test_logprobs_are_charged_only_until_they_are_sent(frugal):
    body = {**ENDLESS, "max_tokens": 125, "logprobs": 256}  # Nearly half of the memory, if all of it is held.
    streams = await asyncio.gather(*(frugal.send(PATH, {**body, "stream": True}) for _ in range(3)))
    assert [parse_events(text)[-1]["choices"][0]["finish_reason"] for _, text in streams] == ["length"] * 3
    statuses = await asyncio.gather(*(frugal.status(PATH, body) for _ in range(3)))
    assert set(statuses) == {200, 503}


async def test_a_body_that_is_only_announced_holds_no_memory(frugal):
    async def nothing():
        yield b"{"
        await asyncio.Event().wait()

    async def has_arrived():
        return 0 < (await frugal.metrics())["aserve:request_memory_bytes"] < 1000

    request = asyncio.create_task(frugal.send(PATH, data=nothing(), headers={"Content-Length": str(MIB)}))
    await eventually(has_arrived)
    request.cancel()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": USER, "logprobs": True, "top_logprobs": 256, "n": 32, "max_tokens": 8}),
        (PATH, {"prompt": [5] * 256, "echo": True, "logprobs": 256, "max_tokens": 0}),
    ],
    ids=["output", "prompt"],
)
async def test_a_reply_takes_no_more_memory_than_its_logprobs_are_charged(scripted, path, body):
    async def size_of_reply():
        async with scripted.session.post(scripted.url + path, json={**body, "ignore_eos": True}) as reply:
            return sum([len(chunk) async for chunk in reply.content.iter_any()])

    await size_of_reply()
    tracemalloc.start()
    try:
        assert await size_of_reply() > 2**16 * 16
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**16 * BYTES_PER_LOGPROB
