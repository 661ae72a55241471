"""What a client writes stays text in event streams, in the log and in the metrics."""

import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.serving import Client, serving_in_thread

FORGERY = 'a"} 1\n\ndata: [DONE]\r\rid: 7\nevent: error\n%s %b {0} \\ \x1b[2J\u2028\x85forged'
NAMES = {"rid": FORGERY, "model": FORGERY, "max_tokens": 200, "stream": True}
CHAT = {**NAMES, "messages": [{"role": "user", "content": FORGERY}], "guided_choice": [FORGERY]}
ONLY_FORGERY = {"guided_choice": [FORGERY], "temperature": 0}


@pytest.fixture(scope="module")
def logging_url(scripted_folder):
    settings = {"log_requests": True, "log_requests_level": 3, "stream_output": True, "reasoning_parser": "none"}
    with serving_in_thread(scripted_folder, served_model_name=FORGERY, **settings) as url:
        yield url


@pytest.fixture
async def client(logging_url):
    async with Client(logging_url) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body", "text_of"),
    [
        ("/generate", {**NAMES, "text": FORGERY, "sampling_params": ONLY_FORGERY}, lambda event: event["text"]),
        ("/v1/completions", {**NAMES, "prompt": FORGERY, **ONLY_FORGERY}, lambda event: event["choices"][0]["text"]),
        ("/v1/chat/completions", CHAT, lambda event: event["choices"][0]["delta"]["content"] or ""),
        ("/v1/messages", CHAT, lambda event: event.get("delta", {}).get("text", "")),
    ],
    ids=["generate", "completions", "chat", "messages"],
)
async def test_output_and_names_forge_no_event_and_no_log_line(client, caplog, path, body, text_of):
    caplog.set_level(logging.INFO, "aserve.observability")
    status, stream = await client.send(path, body)
    assert status == 200
    lines = [line.encode() for line in stream.splitlines() if line]  # Some clients break at more than CR and LF.
    if path != "/v1/messages":
        assert lines.pop() == b"data: [DONE]"
    assert all(line.startswith((b"data: {", b"event: message_", b"event: content_block_")) for line in lines)
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
    assert "".join(map(text_of, events)) == FORGERY
    assert sum(repr(FORGERY) in message for message in caplog.messages) == 2
    assert all(message.isprintable() for message in caplog.messages)


async def test_a_stream_names_its_encoding(client):
    async with await client.open_stream() as reply:
        assert (reply.content_type, reply.charset) == ("text/event-stream", "utf-8")


async def test_metrics_hold_no_label_but_the_served_name(client):
    await client.complete(prompt="Hi", model="other", rid="mine")
    families = text_string_to_metric_families((await client.send("/metrics"))[1])
    labels = {pair for family in families for sample in family.samples for pair in sample.labels.items()}
    assert {pair for pair in labels if pair[0] != "le"} == {("model_name", FORGERY)}
