"""Counts kept as plain numbers, and shown to Prometheus under SGLang's names."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from aserve.api.budgets import RequestMemory
from aserve.api.types import SpecDecodeStats
from aserve.messages import Load

_BOUNDS = tuple(float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 4, 6, 8))


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.seconds = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        """Record `count` events that took `seconds` together."""
        self.counts[bisect_left(_BOUNDS, seconds / count)] += count
        self.seconds += seconds


class _Mark(NamedTuple):
    time: float
    tokens: int
    busy_seconds: float


class Metrics(Collector):
    def __init__(
        self, model_name: str, pool_tokens: int, memory: RequestMemory, refusals: Counter[tuple[str, int]]
    ) -> None:
        """`refusals` are by route and status. They are counted from before the model has loaded."""
        self._memory = memory
        self._refusals = refusals
        self._model_name = model_name
        self.pool_tokens = pool_tokens
        self.load = Load()
        self.live = 0  # Submitted and not ended; the engine may not have seen them all yet.
        self.requests = self.aborted = 0
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token, self.inter_token = Histogram(), Histogram()
        self.end_to_end, self.queue_time = Histogram(), Histogram()
        self.spec_stats = SpecDecodeStats()
        self.tokens_per_second = 0.0
        self.idle_share = 1.0
        self.open_window()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    @property
    def queued(self) -> int:
        return max(self.live - self.load.running, 0)

    @property
    def pool_share(self) -> float:
        return self.load.used_tokens / self.pool_tokens

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    def record_step(self, now: float, busy_seconds: float) -> None:
        self._last_step = _Mark(now, self.generated_tokens, busy_seconds)

    def open_window(self) -> None:
        self._window = self._last_step = _Mark(time.monotonic(), self.generated_tokens, self.load.busy_seconds)
        self._window_seconds = 0.0

    def update_rates(self, step_seconds: float) -> None:
        """While requests run, a window ends where a step did; one that cut through long steps would flicker.

        `step_seconds` is how long the current step has lasted.
        """
        start, now = self._window, time.monotonic()
        end = self._last_step if self.live else self._last_step._replace(time=now)
        if end.time > start.time:
            seconds = self._window_seconds = end.time - start.time
            self.tokens_per_second = (end.tokens - start.tokens) / seconds
            self.idle_share = max(1 - (end.busy_seconds - start.busy_seconds) / seconds, 0.0)
            self._window = self._last_step = end
        elif step_seconds:
            self.idle_share = max(1 - step_seconds / (now - start.time), 0.0)
            if step_seconds > 2 * self._window_seconds:  # The last rate no longer says anything.
                self.tokens_per_second = 0.0

    def summary(self) -> str:
        return (
            f"Running {self.load.running}, queued {self.queued}, {self.tokens_per_second:.1f} tokens/s, "
            f"cache {self.pool_share:.0%} in use, hit rate {self.hit_rate:.0%}, device {self.idle_share:.0%} idle"
        )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "sglang:num_running_reqs", "Requests in the batch.", self.load.running),
            (gauge, "sglang:num_queue_reqs", "Requests that wait.", self.queued),
            (gauge, "sglang:num_used_tokens", "Cache slots that live requests hold.", self.load.used_tokens),
            (gauge, "sglang:max_total_num_tokens", "Slots in the cache.", self.pool_tokens),
            (gauge, "sglang:token_usage", "Share of the cache that live requests hold.", self.pool_share),
            (gauge, "sglang:cache_hit_rate", "Share of all prompt tokens found in the cache.", self.hit_rate),
            (gauge, "sglang:gen_throughput", "Tokens generated in the last second.", self.tokens_per_second),
            (
                gauge,
                "sglang:spec_accept_length",
                "Tokens from a step that verifies drafts.",
                self.spec_stats.accept_length,
            ),
            (gauge, "aserve:device_idle_ratio", "Share of the last second without a step.", self.idle_share),
            (gauge, "aserve:request_memory_bytes", "Host memory charged to live requests.", self._memory.used),
            (gauge, "aserve:request_memory_limit_bytes", "Host memory for requests.", self._memory.size),
            (counter, "aserve:device_busy_seconds", "Time spent executing steps.", self.load.busy_seconds),
            (counter, "sglang:prompt_tokens", "Prompt tokens served.", self.prompt_tokens),
            (counter, "sglang:generation_tokens", "Tokens generated.", self.generated_tokens),
            (counter, "sglang:cached_tokens", "Prompt tokens found in the cache.", self.cached_tokens),
            (counter, "sglang:num_requests", "Requests that ended.", self.requests),
            (counter, "sglang:num_aborted_requests", "Requests that were aborted or failed.", self.aborted),
        ):
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family
        labels = ["model_name", "route", "status"]
        refused = counter("aserve:refused_requests", "Requests that were answered with an error.", labels=labels)
        for (route, status), count in self._refusals.items():
            refused.add_metric([self._model_name, route, str(status)], count)
        yield refused
        for name, meaning, histogram in (
            ("sglang:time_to_first_token_seconds", "From arrival to the first token.", self.first_token),
            ("sglang:inter_token_latency_seconds", "From one token to the next.", self.inter_token),
            ("sglang:e2e_request_latency_seconds", "From arrival to the last token.", self.end_to_end),
            ("sglang:queue_time_seconds", "Time before a request joined the batch.", self.queue_time),
        ):
            buckets = list(zip([*map(str, _BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True))
            distribution = HistogramMetricFamily(name, meaning, labels=["model_name"])
            distribution.add_metric([self._model_name], buckets, histogram.seconds)
            yield distribution
