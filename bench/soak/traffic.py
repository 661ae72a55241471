"""The kinds of client in a soak. Each makes one request and checks the reply."""

import asyncio
import json
import math
import random
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp
import orjson

from bench.server import BenchError

Body = dict[str, Any]

_TOKEN_IDS = range(10, 250)  # Even a tiny test model has these.
_VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "stars": {"enum": [1, 2, 3]}},
    "required": ["ok", "stars"],
    "additionalProperties": False,
}
_BAD_FIELDS: list[Body] = [
    {"prompt": []},
    {"prompt": [1, -1]},
    {"prompt": [2**40]},
    {"prompt": None},
    {"prompt": "\ud800"},
    {"max_tokens": -1},
    {"max_tokens": 10**9},
    {"temperature": -1},
    {"temperature": math.nan},
    {"top_p": 0},
    {"n": 0},
    {"logit_bias": {"-5": 1}},
    {"regex": "(a"},
    {"json_schema": '{"type": "colour"}'},
]


def check(holds: object, complaint: str, reply: object) -> None:
    if not holds:
        raise BenchError(f"{complaint}: {str(reply)[-400:]}")


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, seed: int, longest_prompt: int) -> None:
        self._session = session
        self._longest_prompt = longest_prompt
        rng = random.Random(seed)
        self.prefixes = [rng.choices(_TOKEN_IDS, k=rng.randint(32, longest_prompt // 2)) for _ in range(6)]
        self.adapters: list[str] = []  # Those that stay loaded.

    def prompt(self, rng: random.Random) -> list[int]:
        """Most are short, a few are long, and half begin like another."""
        shared = rng.choice(self.prefixes) if rng.random() < 0.5 else []
        length = round((self._longest_prompt - len(shared)) ** rng.random())
        return shared[: rng.randint(0, 2 * len(shared))] + rng.choices(_TOKEN_IDS, k=length)

    def adapter(self, rng: random.Random) -> str | None:
        """A third of the requests are for the base model."""
        return rng.choice(self.adapters) if self.adapters and rng.random() < 2 / 3 else None

    def options(self, rng: random.Random) -> Body:
        """The fields that completions and chats share."""
        sampling: list[Body] = [
            {"temperature": 0},
            {"temperature": 0.7, "top_p": 0.9},
            {"temperature": 1.2, "top_k": 20, "min_p": 0.05, "seed": rng.getrandbits(32)},
            {"frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"42": 2}},
        ]
        base = {"max_tokens": round(64 ** rng.random()), "ignore_eos": True}
        return {**base, **rng.choice(sampling), "lora_path": self.adapter(rng)}

    async def get(self, route: str) -> Any:
        async with self._session.get(route, raise_for_status=True) as reply:
            return await reply.json()

    async def send(self, route: str, body: Body, caller: str = "") -> tuple[int, str]:
        """The server checks no key, but lets those who send different ones take turns."""
        async with self._session.post(route, json=body, headers={"X-Api-Key": caller}) as reply:
            return reply.status, await reply.text()

    async def post(self, route: str, body: Body, caller: str = "") -> Any:
        status, text = await self.send(route, body, caller)
        check(status == 200, f"HTTP {status} from {route}", text)
        return orjson.loads(text)

    async def generate_during(self, body: Body, action: Callable[[], Awaitable[object]]) -> Any:
        """Does `action` once the server has taken the request, and returns the stream's last event."""
        async with self._session.post("/generate", json=body | {"stream": True}, raise_for_status=True) as reply:
            received, _ = await asyncio.gather(reply.read(), action())
        return orjson.loads(received.split(b"data: ")[-2])

    async def abandon(self, rng: random.Random, route: str, body: Body) -> None:
        body = body | {"stream": rng.random() < 0.7, "n": rng.randint(1, 2), "max_tokens": 64}
        with suppress(TimeoutError):
            async with asyncio.timeout(any_moment(rng)), self._session.post(route, json=body) as reply:
                check(reply.status == 200, f"HTTP {reply.status}", body)
                await reply.content.read(rng.choice([1, -1]))

    async def whole(self, rng: random.Random) -> None:
        body = self._body(rng)
        check_usage(body, await self.post("/v1/completions", body))

    async def streamed(self, rng: random.Random) -> None:
        body = self._body(rng, stream=True, stream_options={"include_usage": True})
        async with self._session.post("/v1/completions", json=body) as reply:
            received = await reply.read()
        *events, done, _ = [event.removeprefix(b"data: ") for event in (b"\n\n\n\n" + received).split(b"\n\n")]
        check(reply.status == 200 and done == b"[DONE]", "the stream did not end properly", received)
        *chunks, last = map(orjson.loads, filter(None, events))
        reasons = [choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", ())]
        check(list(filter(None, reasons)) == ["length"], "not exactly one finish", received)
        check_usage(body, last)

    async def grammar(self, rng: random.Random) -> None:
        body = self._body(rng, max_tokens=64, ignore_eos=False)
        pattern = f"{rng.randrange(500)}-[a-z]{{1,5}}"  # More patterns than the server caches.
        body |= {"regex": pattern} if rng.random() < 0.5 else {"json_schema": json.dumps(_VERDICT)}
        choice = (await self.post("/v1/completions", body))["choices"][0]
        if "regex" in body:
            check(re.fullmatch(pattern, choice["text"]), f"no match for {pattern}", choice)
        elif choice["finish_reason"] != "length":  # Indentation alone can use up the budget.
            check(list(json.loads(choice["text"])) == _VERDICT["required"], "not the schema's keys", choice)

    async def logprobs(self, rng: random.Random) -> None:
        body = self._body(rng, logprobs=rng.randint(1, 5), echo=rng.random() < 0.5)
        scores = (await self.post("/v1/completions", body))["choices"][0]["logprobs"]["token_logprobs"]
        check(len(scores) == body["max_tokens"] + body["echo"] * len(body["prompt"]), "wrong count", scores)
        check(all(-math.inf < score <= 0 for score in scores[body["echo"] :]), "not logprobs", scores)

    async def several(self, rng: random.Random) -> None:
        body = self._body(rng, n=rng.randint(2, 4))
        reply = await self.post("/v1/completions", body)
        check([choice["index"] for choice in reply["choices"]] == list(range(body["n"])), "wrong choices", reply)
        check_usage(body, reply)

    async def bad(self, rng: random.Random) -> None:
        fields = rng.choice(_BAD_FIELDS)
        text = json.dumps(self._body(rng, stream=rng.random() < 0.5) | fields)
        data = text[:-1] if rng.random() < 0.1 else text
        async with self._session.post("/v1/completions", data=data, headers={"Content-Type": "application/json"}) as r:
            check(r.status == 400, f"HTTP {r.status} for {fields!a}", await r.text())

    async def disconnect(self, rng: random.Random) -> None:
        await self.abandon(rng, "/v1/completions", self._body(rng))

    async def abort(self, rng: random.Random) -> None:
        rid = f"soak-{rng.getrandbits(64):016x}"
        body = {
            "input_ids": self.prompt(rng),
            "rid": rid,
            "lora_path": self.adapter(rng),
            "sampling_params": {"max_new_tokens": 64, "ignore_eos": True},
        }

        async def interrupt() -> None:
            await asyncio.sleep(any_moment(rng))
            async with self._session.post("/abort_request", json={"rid": rid}, raise_for_status=True):
                pass

        reply, _ = await asyncio.gather(self.post("/generate", body), interrupt())
        check(reply["meta_info"]["finish_reason"]["type"] in ("abort", "length"), "wrong finish", reply)

    def _body(self, rng: random.Random, **fields: Any) -> Body:
        return {"prompt": self.prompt(rng), **self.options(rng), **fields}


def any_moment(rng: random.Random) -> float:
    """From a millisecond to a second, so that it finds requests in every state on any hardware."""
    return 1000 ** -rng.random()


def check_usage(body: Body, reply: Body) -> None:
    usage = reply.get("usage") or {}
    expected = (len(body["prompt"]), body["max_tokens"] * body.get("n", 1))
    check((usage.get("prompt_tokens"), usage.get("completion_tokens")) == expected, f"usage is not {expected}", reply)
