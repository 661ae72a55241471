"""Requests whose logprobs show whether the server still computes the right answer in the middle of a soak."""

import math
import random
import time
from collections import Counter
from typing import NamedTuple

from bench.soak.traffic import Body, Traffic, check

_WATCHED = list(range(10, 42))  # The logprobs of many tokens average rounding out; a single one would not.
_PAGE = slice(16, 32)
_LONG_ANSWER = 160  # Well beyond the room that admission leaves a request to grow.
_FLOAT32_TOLERANCE = 0.001
_LEAST_EFFECT = 0.02


class Position(NamedTuple):
    token: int
    watched: list[float]

    def distance(self, other: "Position") -> float:
        """The root mean square of the logprobs' differences."""
        return math.dist(self.watched, other.watched) / math.sqrt(len(self.watched))


class Probes:
    def __init__(self, traffic: Traffic, pool: int, allowed_seconds: float) -> None:
        self._allowed_seconds = allowed_seconds
        self._longest_wait = 0.0
        self._traffic = traffic
        self._pool = pool
        self._expected: list[tuple[list[int], list[Position]]] = []
        self._tolerance = self._effect = self._largest = 0.0
        self._counts: Counter[str] = Counter()

    async def calibrate(self, is_float32: bool, tolerance: float | None) -> None:
        """Record the idle server's answers, and how far one wrong page of the prompt moves them."""
        effects = []
        for prefix in self._traffic.prefixes:  # Probes share cached pages with the traffic.
            prompt = [*prefix, 11, 12, 13]
            wrong = prompt.copy()
            wrong[_PAGE] = [token + 1 for token in prompt[_PAGE]]
            answer = await self._answer(prompt)
            self._expected.append((prompt, answer))
            effects.append(answer[0].distance((await self._answer(wrong))[0]))
        self._effect = min(effects)
        self._tolerance = tolerance or (_FLOAT32_TOLERANCE if is_float32 else self._effect / 2)
        check(self._effect > max(self._tolerance, _LEAST_EFFECT), "probes would not notice a wrong page", effects)

    async def probe(self, rng: random.Random) -> None:
        """A fixed prompt gets the idle server's answer, up to the first near-tie that goes the other way."""
        prompt, expected = rng.choice(self._expected)
        began = time.monotonic()
        answer = await self._answer(prompt)
        self._longest_wait = max(self._longest_wait, wait := time.monotonic() - began)
        check(wait <= self._allowed_seconds, "a probe waited too long", f"{wait:.1f} s")
        for got, wanted in zip(answer, expected, strict=True):
            self._compare(got, wanted)
            if got.token != wanted.token:
                self._counts["near-ties"] += 1
                break

    async def overfill(self, rng: random.Random) -> None:
        """More samples than the pool holds. One that was retracted must have the logprobs of an uncached prefill."""
        prompt, samples = self._traffic.prompt(rng)[:32], min(self._pool // _LONG_ANSWER + 2, 128)
        metas = await self._generate(prompt, {"max_new_tokens": _LONG_ANSWER, "n": samples})
        self._counts["retractions"] += sum(meta["num_retractions"] for meta in metas)
        answer = _positions(max(metas, key=lambda meta: meta["num_retractions"]), "output")
        check(len(answer) == _LONG_ANSWER, "tokens were lost or repeated", len(answer))
        whole = prompt + [position.token for position in answer]
        (rescored,) = await self._generate(whole, {"max_new_tokens": 0}, logprob_start_len=0)
        for got, wanted in zip(answer, _positions(rescored, "input")[-_LONG_ANSWER:], strict=True):
            self._compare(got, wanted)

    def summary(self) -> str:
        return (
            f"Probes' logprobs were off by at most {self._largest:.2g}; {self._tolerance:.2g} is allowed, and a wrong "
            f"page moves them by {self._effect:.2g}. The slowest took {self._longest_wait:.1f} s. "
            f"Counted: {dict(self._counts)}"
        )

    @property
    def saw_retractions(self) -> bool:
        return self._counts["retractions"] > 0

    def _compare(self, got: Position, wanted: Position) -> None:
        distance = got.distance(wanted)
        self._largest = max(self._largest, distance)
        self._counts["positions"] += 1
        check(distance <= self._tolerance, f"logprobs are off by {distance:.2g}", (got.watched[:4], wanted.watched[:4]))

    async def _answer(self, prompt: list[int]) -> list[Position]:
        (meta,) = await self._generate(prompt, {"temperature": 0, "max_new_tokens": 8}, top_logprobs_num=1)
        self._counts["cached tokens"] += meta["cached_tokens"]
        chosen, best = meta["output_token_logprobs"], meta["output_top_logprobs"]
        check([entry[0] for entry in chosen] == [top[0][0] for top in best], "not the likeliest tokens", (chosen, best))
        return _positions(meta, "output")

    async def _generate(self, prompt: list[int], sampling: Body, **fields: int) -> list[Body]:
        """The `meta_info` of each sample."""
        body = {"input_ids": [prompt], "sampling_params": {"ignore_eos": True, **sampling}, **fields}
        body |= {"return_logprob": True, "token_ids_logprob": _WATCHED, "user": "probes"}
        replies = await self._traffic.post("/generate", body)
        return [reply["meta_info"] for reply in replies]


def _positions(meta: Body, side: str) -> list[Position]:
    pairs = zip(meta[f"{side}_token_logprobs"], meta[f"{side}_token_ids_logprobs"], strict=True)
    return [Position(chosen[1], [entry[0] for entry in watched]) for chosen, watched in pairs if watched]
