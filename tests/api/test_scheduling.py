"""Turns, priorities, deadlines and salts, as a client sees them."""

import asyncio

import pytest

import aserve
from aserve.api.grammar import GrammarCompiler
from aserve.api.shares import shares_of
from aserve.api.types import SchedulingParams
from aserve.settings import make_settings
from tests.api.gate import Gate
from tests.api.serving import ENDLESS, Client, serving, serving_in_thread

PATH = "/v1/completions"
USER = [{"role": "user", "content": "Hello, " * 20}]
FINITE = {**ENDLESS, "max_tokens": 20}
QUEUE = 64


@pytest.fixture(scope="module")
def narrow_url(scripted_folder):
    with serving_in_thread(scripted_folder, max_running_requests=1, max_queued_requests=QUEUE) as url:
        yield url


@pytest.fixture
async def narrow(narrow_url):
    """A client of a server with one place."""
    async with Client(narrow_url) as client:
        yield client
        await client.send("/abort_request", {"abort_all": True})
        await client.until_load(0)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({**FINITE, "user": "other"}, {}),
        (FINITE, {"Authorization": "Bearer other"}),
        ({**FINITE, "max_tokens": 4}, {}),
    ],
    ids=["another user", "another key", "a short request"],
)
async def test_a_caller_gets_the_next_place_however_many_requests_came_first(narrow, body, headers):
    running = await narrow.open_stream()
    waiting = [asyncio.create_task(narrow.send(PATH, ENDLESS)) for _ in range(3)]
    await narrow.until_load(1, waiting=3)
    late = asyncio.create_task(narrow.status(PATH, body, headers=headers))
    await narrow.until_load(1, waiting=4)
    running.close()
    assert await asyncio.wait_for(late, 60) == 200
    assert not any(task.cancel() is False for task in waiting)


async def test_batches_leave_room_in_the_queue_and_yield_the_next_place(narrow):
    running, batches = await narrow.open_stream({**ENDLESS, "n": 8, "rid": "first"}), []
    while (reply := await narrow.session.post(narrow.url + PATH, json={**ENDLESS, "n": 8, "stream": True})).ok:
        batches.append(reply)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "for this caller" in await reply.text()
    single = asyncio.create_task(narrow.status(PATH, FINITE))
    await narrow.until_load(1, waiting=8 + 8 * len(batches))
    await narrow.send("/abort_request", {"rid": "first_0"})
    assert await asyncio.wait_for(single, 60) == 200
    running.close()


async def order_served(client, bodies):
    running, order = await client.open_stream(), []

    async def send(name):
        await client.json("/generate", {"text": "Hi", "sampling_params": {"ignore_eos": True}, **bodies[name]})
        order.append(name)

    tasks = []
    for name in bodies:
        tasks.append(asyncio.create_task(send(name)))
        await client.until_load(1, waiting=len(tasks))
    running.close()
    await asyncio.gather(*tasks)
    return order


async def test_priority_orders_a_clients_own_requests_the_highest_first(narrow):
    bodies = {"low": {"priority": -1}, "unset": {}, "high": {"priority": 5}}
    assert await order_served(narrow, bodies) == ["high", "unset", "low"]


@pytest.mark.parametrize(
    ("flags", "stated", "expected"),
    [
        ({}, 3, (0, -3)),
        ({"enable_priority_scheduling": True}, 3, (-3, -3)),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, 3, (3, 3)),
        ({"scheduling_policy": "priority"}, 3, (3, 3)),
        ({"scheduling_policy": "priority", "default_priority_value": 7}, None, (7, 7)),
    ],
)
def test_the_flags_decide_the_direction_and_reach_of_a_priority(flags, stated, expected):
    of_client, of_user, _ = shares_of(make_settings({"model": "m", **flags}), "c", SchedulingParams(priority=stated), 1)
    assert (of_client.priority, of_user.priority) == expected


def test_contradicting_priority_settings_are_refused():
    with pytest.raises(aserve.StartError, match="contradict"):
        make_settings({"model": "m", "scheduling_policy": "fcfs", "enable_priority_scheduling": True})
    with pytest.raises(aserve.RequestError, match="enable-priority-scheduling"):
        settings = make_settings({"model": "m", "abort_on_priority_when_disabled": True})
        shares_of(settings, "c", SchedulingParams(priority=1), 1)


async def test_a_deadline_ends_a_request_that_runs_or_waits(narrow):
    assert "0.2 s (its timeout)" in await narrow.refusal(PATH, {**ENDLESS, "timeout": 0.2}, status=504)
    await narrow.until_load(0)
    running = await narrow.open_stream()
    assert (await narrow.events("/generate", {"text": ["Hi"], "timeout": 0.2}))[-1]["error"]["code"] == 504
    await narrow.until_load(1)
    running.close()


async def test_a_deadline_covers_the_compiling_of_a_grammar(narrow, monkeypatch):
    gate = Gate(monkeypatch, GrammarCompiler, "compile")
    assert "its timeout" in await narrow.refusal(PATH, {**FINITE, "regex": "late", "timeout": 0.1}, status=504)
    gate.open()


async def test_the_servers_deadline_and_first_come_first_served(scripted_folder):
    settings = {"request_timeout": 0.2, "scheduling_policy": "fcfs", "max_running_requests": 1}
    async with serving(scripted_folder, **settings) as client:
        assert "--request-timeout" in await client.refusal(PATH, ENDLESS, status=504)
        with pytest.raises(TimeoutError, match="--request-timeout"):
            await client.engine.generate("Hi", max_tokens=60_000, ignore_eos=True)
        assert "fcfs" in await client.refusal(PATH, {**FINITE, "priority": 1})
        running = await client.open_stream({**ENDLESS, "timeout": 600})
        second = asyncio.create_task(client.open_stream({**ENDLESS, "timeout": 600}))
        await client.until_load(1, waiting=1)
        short = asyncio.create_task(client.status(PATH, {"prompt": "Hi", "user": "other", "timeout": 600}))
        await client.until_load(1, waiting=2)
        running.close()
        running = await second
        await client.until_load(1, waiting=1)
        running.close()
        assert await short == 200


@pytest.mark.parametrize(
    ("path", "body", "cached"),
    [
        (PATH, {"prompt": "a" * 99}, lambda reply: reply["usage"]["prompt_tokens_details"]["cached_tokens"]),
        ("/generate", {"text": ["b" * 99]}, lambda reply: reply[0]["meta_info"]["cached_tokens"]),
        ("/v1/messages", {"messages": USER}, lambda reply: reply["usage"]["cache_read_input_tokens"]),
        ("/v1/responses", {"input": "c" * 99}, lambda reply: reply["usage"]["input_tokens_details"]["cached_tokens"]),
    ],
    ids=["completions", "generate", "messages", "responses"],
)
async def test_a_prefix_is_shared_only_under_the_same_salt(narrow, path, body, cached):
    salts = [{"cache_salt": "one"}, {"cache_salt": "two"}, {}, {"extra_key": "one"}, {"cache_salt": "one"}]
    replies = [await narrow.json(path, {"model": "m", "max_tokens": 1, **body, **salt}) for salt in salts]
    assert [cached(reply) > 0 for reply in replies] == [False, False, False, False, True]
