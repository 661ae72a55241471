"""What /metrics counts."""

from tests.api.serving import ENDLESS, eventually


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
