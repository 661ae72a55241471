"""What /metrics counts."""

import asyncio
import json
import re
from collections import Counter

import pytest

from aserve.api.budgets import RequestMemory
from aserve.engine.runner import ModelRunner
from aserve.observability.metrics import Metrics
from aserve.settings import Settings
from tests.api.gate import Gate
from tests.api.serving import ENDLESS, eventually
from tests.command import ROOT


async def test_metrics_count_what_was_served_and_fall_to_rest(scripted):
    before = await scripted.metrics()
    await scripted.complete(prompt="<story>", n=2)
    gained = {name: value - before[name] for name, value in (await scripted.metrics()).items()}
    expected = {
        "num_requests_total": 2,
        "num_aborted_requests_total": 0,
        "prompt_tokens_total": 4,
        "generation_tokens_total": 16,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 14,
        "e2e_request_latency_seconds_count": 2,
        "queue_time_seconds_count": 2,
    }
    assert {name: gained[f"sglang:{name}"] for name in expected} == expected

    async def is_working():
        metrics = await scripted.metrics()
        return metrics["sglang:gen_throughput"] > 0 and metrics["aserve:device_idle_ratio"] < 1

    async def is_resting():
        metrics = await scripted.metrics()
        return metrics["sglang:gen_throughput"] == 0 and metrics["aserve:device_idle_ratio"] == 1

    busy = await scripted.open_stream(ENDLESS)
    await eventually(is_working)
    busy.close()
    await eventually(is_resting)


async def test_a_long_step_shows_as_running_and_busy(scripted, monkeypatch):
    gate = Gate(monkeypatch, ModelRunner, "launch")
    request = asyncio.create_task(scripted.complete(prompt="<story>"))

    async def is_shown():
        metrics = await scripted.metrics()
        load = metrics["sglang:num_running_reqs"], metrics["sglang:num_queue_reqs"]
        return load == (1, 0) and metrics["aserve:device_idle_ratio"] < 0.5

    await eventually(is_shown)
    gate.open()
    await request


def test_steps_that_outlast_a_tick_give_a_steady_rate(monkeypatch):
    now = 0.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    metrics = Metrics("m", 1, RequestMemory(Settings(model="m")), Counter())
    metrics.live, rates = 1, []
    for tenth in range(1, 200):
        now = tenth / 10
        if tenth % 25 == 0:
            metrics.generated_tokens += 10
            metrics.record_step(now, busy_seconds=now)
        if tenth % 10 == 0:
            metrics.update_rates(step_seconds=tenth % 25 / 10)
            rates.append(metrics.tokens_per_second)
            assert metrics.idle_share == pytest.approx(0)
    assert rates[2:] == pytest.approx([4.0] * 17)


async def test_the_dashboard_reads_only_metrics_that_exist(scripted):
    await scripted.refusal("/v1/completions", {})
    dashboard = json.loads((ROOT / "examples/grafana_dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    names = set(re.findall(r"(?:sglang|aserve):\w+", " ".join(queries)))
    assert len(names) > 10
    assert names <= (await scripted.metrics()).keys()
