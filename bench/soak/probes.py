"""Requests whose logprobs show whether the server still computes the right answer in the middle of a soak."""

import asyncio
import itertools
import math
import random
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from bench.soak.images import chat_about, draw_image
from bench.soak.traffic import Body, Traffic, check

_WATCHED = list(range(10, 42))  # The logprobs of many tokens average rounding out; a single one would not.
_PAGE = slice(16, 32)
_IMAGE_SIZE = (56, 40)
_GREEDY = {"temperature": 0, "max_new_tokens": 8}
_LONG_ANSWER = 160  # Well beyond the room that admission leaves a request to grow.
_REPETITIVE = {"42": 12, "43": 12}  # A random model seldom repeats itself, so hardly any lookup would be accepted.
_FLOAT32_TOLERANCE = 0.001
_LEAST_EFFECT = 0.02


class Position(NamedTuple):
    token: int
    watched: list[float]

    def distance(self, other: "Position") -> float:
        """The root mean square of the logprobs' differences."""
        return math.dist(self.watched, other.watched) / math.sqrt(len(self.watched))

    def centered(self) -> "Position":
        """A bias on other tokens shifts all the watched logprobs alike."""
        mean = statistics.fmean(self.watched)
        return Position(self.token, [logprob - mean for logprob in self.watched])


class Question(NamedTuple):
    prompt: list[int]
    images: Sequence[str] = ()
    adapter: str | None = None

    def body(self, **sampling: Any) -> Body:
        body = {"input_ids": self.prompt, "image_data": self.images or None, "lora_path": self.adapter}
        body |= {"return_logprob": True, "token_ids_logprob": _WATCHED, "top_logprobs_num": 1, "user": "probes"}
        return body | {"sampling_params": {"ignore_eos": True, **sampling}}


class Probes:
    def __init__(self, traffic: Traffic, pool: int, allowed_seconds: float) -> None:
        self._allowed_seconds = allowed_seconds
        self._longest_wait = 0.0
        self._traffic = traffic
        self._pool = pool
        # Both by what the questions of a kind differ in: a page, an image or the adapter.
        self._expected: dict[str, list[tuple[Question, list[Position]]]] = {}
        self._effects: dict[str, float] = {}
        self._image_token: int | None = None
        self._tolerance = self._largest = 0.0
        self._counts: Counter[str] = Counter()

    async def calibrate(self, rng: random.Random, has_vision: bool, is_float32: bool, tolerance: float | None) -> None:
        """Record the idle server's answers, and how far a wrong page, image or adapter moves them."""
        prompts = [[*prefix, 11, 12, 13] for prefix in self._traffic.prefixes]  # They share pages with the traffic.
        for prompt in prompts:
            other = prompt.copy()
            other[_PAGE] = [token + 1 for token in prompt[_PAGE]]
            await self._learn("page", [Question(prompt), Question(other)])
        if adapters := self._traffic.adapters:
            for prompt in (min(prompts, key=len), max(prompts, key=len)):
                await self._learn("adapter", [Question(prompt, adapter=name) for name in (None, *adapters)])
        if has_vision:
            for count, prompt in zip((1, 1, 2), prompts, strict=False):
                await self._learn("image", await self._image_questions(rng, prompt, count))
        least = min(self._effects.values())
        self._tolerance = tolerance or (_FLOAT32_TOLERANCE if is_float32 else least / 2)
        check(least > max(self._tolerance, _LEAST_EFFECT), "probes would not notice a mix-up", self._effects)

    async def probe(self, rng: random.Random) -> None:
        kind = rng.choice(list(self._expected))
        question, expected = rng.choice(self._expected[kind])
        began = time.monotonic()
        meta = await self._generate(question.body(**_GREEDY))
        self._longest_wait = max(self._longest_wait, wait := time.monotonic() - began)
        check(wait <= self._allowed_seconds, "a probe waited too long", f"{wait:.1f} s")
        self._check_answer(kind, meta, expected)

    async def probe_alias(
        self, rng: random.Random, adapter: str, alias: str, meanwhile: Callable[[], Awaitable[object]]
    ) -> None:
        """`alias` has the weights of `adapter`, and so its answers, whatever is done to that name `meanwhile`."""
        question, expected = rng.choice([pair for pair in self._expected["adapter"] if pair[0].adapter == adapter])
        reply = await self._traffic.generate_during(question._replace(adapter=alias).body(**_GREEDY), meanwhile)
        self._check_answer("swapped adapter", reply["meta_info"], expected)

    async def overfill(self, rng: random.Random) -> None:
        """More samples than the pool holds. One that was retracted must have the logprobs of an uncached prefill."""
        question = Question(self._traffic.prompt(rng)[:32], adapter=self._traffic.adapter(rng))
        if "image" in self._expected and rng.random() < 0.5:
            question, _ = rng.choice(self._expected["image"])
        bias = rng.choice([None, _REPETITIVE])
        body = question.body(max_new_tokens=_LONG_ANSWER, logit_bias=bias)
        samples = min(self._pool // _LONG_ANSWER + 2, 128)
        # Each comes from another caller, because one alone would get too few places to fill the pool.
        metas = await asyncio.gather(*(self._generate(body, f"filler {i}") for i in range(samples)))
        self._counts["retractions"] += sum(meta["num_retractions"] for meta in metas)
        answer = _positions(max(metas, key=lambda meta: meta["num_retractions"]), "output")
        check(len(answer) == _LONG_ANSWER, "tokens were lost or repeated", len(answer))
        # In a prompt, a sampled placeholder would ask for another image.
        answer = list(itertools.takewhile(lambda position: position.token != self._image_token, answer))
        whole = question._replace(prompt=question.prompt + [position.token for position in answer])
        rescored = _positions(await self._generate(whole.body(max_new_tokens=0) | {"logprob_start_len": 0}), "input")
        for got, wanted in zip(answer, rescored[len(rescored) - len(answer) :], strict=True):
            self._compare("overfill", *((got.centered(), wanted.centered()) if bias else (got, wanted)))

    def summary(self) -> str:
        effects = ", ".join(f"{effect:.2g} by a wrong {kind}" for kind, effect in self._effects.items())
        return (
            f"Probes' logprobs were off by at most {self._largest:.2g}; {self._tolerance:.2g} is allowed. They are "
            f"moved {effects}. The slowest took {self._longest_wait:.1f} s. Counted: {dict(self._counts)}"
        )

    @property
    def saw_retractions(self) -> bool:
        return self._counts["retractions"] > 0

    async def _image_questions(self, rng: random.Random, prompt: list[int], count: int) -> list[Question]:
        """They have the same tokens, and differ only in the pixels of their last image."""
        shared, adapter = [draw_image(rng, _IMAGE_SIZE) for _ in range(count - 1)], self._traffic.adapter(rng)
        choices = [[*shared, draw_image(rng, _IMAGE_SIZE)] for _ in range(2)]
        # Enough text follows that a snapshot of the recurrent state, and so a cache hit, lies beyond the images.
        chat = await self._traffic.post("/tokenize", {"messages": chat_about(choices[0], "0123456789" * 8)})
        self._image_token = statistics.mode(chat["tokens"])
        return [Question(prompt[:24] + chat["tokens"], images, adapter) for images in choices]

    async def _learn(self, kind: str, questions: list[Question]) -> None:
        """A salt keeps the prefix cache out of the known answers."""
        bodies = [question.body(**_GREEDY) | {"cache_salt": uuid.uuid4().hex} for question in questions]
        answers = [_greedy_positions(await self._generate(body)) for body in bodies]
        self._expected.setdefault(kind, []).extend(zip(questions, answers, strict=True))
        effect = min(one[0].distance(other[0]) for one, other in itertools.combinations(answers, 2))
        self._effects[kind] = min(self._effects.get(kind, math.inf), effect)

    def _check_answer(self, kind: str, meta: Body, expected: list[Position]) -> None:
        """It is the idle server's, up to the first near-tie that goes the other way."""
        self._counts[f"{kind} probes"] += 1
        self._counts[f"{kind} cache hits"] += meta["cached_tokens"] > 0
        for got, wanted in zip(_greedy_positions(meta), expected, strict=True):
            self._compare(kind, got, wanted)
            if got.token != wanted.token:
                self._counts["near-ties"] += 1
                break

    def _compare(self, kind: str, got: Position, wanted: Position) -> None:
        distance = got.distance(wanted)
        self._largest = max(self._largest, distance)
        self._counts["positions"] += 1
        complaint = f"the {kind} probe's logprobs are off by {distance:.2g}"
        check(distance <= self._tolerance, complaint, (got.watched[:4], wanted.watched[:4]))

    async def _generate(self, body: Body, caller: str = "") -> Body:
        """The reply's `meta_info`."""
        return (await self._traffic.post("/generate", body, caller))["meta_info"]


def _greedy_positions(meta: Body) -> list[Position]:
    chosen, best = meta["output_token_logprobs"], meta["output_top_logprobs"]
    check([entry[0] for entry in chosen] == [top[0][0] for top in best], "not the likeliest tokens", (chosen, best))
    return _positions(meta, "output")


def _positions(meta: Body, side: str) -> list[Position]:
    pairs = zip(meta[f"{side}_token_logprobs"], meta[f"{side}_token_ids_logprobs"], strict=True)
    return [Position(chosen[1], [entry[0] for entry in watched]) for chosen, watched in pairs if watched]
