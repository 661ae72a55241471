"""Request ids, and the traces that a request leaves in the log, the metrics and a collector."""

import asyncio
import json
import logging
import queue
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

import aserve
from tests.api.serving import ENDLESS, Client, hosting, serving, serving_in_thread

PATH = "/v1/completions"
KEY = {"Authorization": "Bearer secret"}
STORY = {"prompt": "<story>", "temperature": 0}
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def logging_url(scripted_folder):
    with serving_in_thread(scripted_folder, log_requests=True, log_requests_format="json", api_key="secret") as url:
        yield url


@pytest.fixture
async def client(logging_url, caplog):
    caplog.set_level(logging.INFO, "aserve.observability")
    async with Client(logging_url) as client:
        yield client


def lines_of(caplog, request_id):
    lines = [json.loads(record.message) for record in caplog.records if record.name.startswith("aserve.observability")]
    return [line for line in lines if line["request_id"] == request_id]


async def refusals(client):
    families = text_string_to_metric_families((await client.send("/metrics"))[1])
    (samples,) = (family.samples for family in families if family.name == "aserve:refused_requests")
    return {(sample.labels["route"], int(sample.labels["status"])): sample.value for sample in samples}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given", ['my "id" %s é', None])
async def test_a_request_id_is_taken_or_made_and_is_echoed_and_logged(client, caplog, stream, given):
    headers = KEY | ({"x-request-id": given} if given else {})
    body = {**STORY, "stream": stream, "cache_salt": "salty"}
    async with client.session.post(client.url + PATH, json=body, headers=headers) as reply:
        await reply.read()
    request_id = reply.headers["X-Request-Id"]
    assert request_id == given or (not given and len(request_id) == 32)
    started, finished = lines_of(caplog, request_id)
    assert (started["event"], started["prompt"]) == ("request.started", "<story>")
    assert (finished["event"], finished["rid"], finished["completion_tokens"]) == (
        "request.finished",
        started["rid"],
        8,
    )
    assert "secret" not in caplog.text and "salty" not in caplog.text


@pytest.mark.parametrize(
    ("path", "arguments", "route", "status"),
    [
        (PATH, {"json": {}, "headers": KEY}, PATH, 400),
        ("/v1/tokenize", {"json": {}, "headers": {}}, "/tokenize", 401),
        ("/v1/any%0Athing", {"headers": KEY}, "none", 404),
        ("/v1/responses/mine", {"headers": KEY}, "/v1/responses/{id}", 405),
        (PATH, {"json": {**ENDLESS, "stream": True, "timeout": 0.3}, "headers": KEY}, PATH, 504),
    ],
    ids=["400", "401", "404", "405", "in a stream"],
)
async def test_every_refusal_is_counted_and_logged(client, caplog, path, arguments, route, status):
    before = (await refusals(client)).get((route, status), 0)
    headers = arguments["headers"] | {"X-Request-Id": "refused"}
    async with client.session.post(client.url + path, json=arguments.get("json"), headers=headers) as reply:
        await reply.read()
    assert reply.headers["X-Request-Id"] == "refused"
    assert (await refusals(client))[route, status] == before + 1
    line = lines_of(caplog, "refused")[-1]
    assert (line["event"], line["route"], line["status"]) == ("request.refused", route, status)


@pytest.fixture
def otlp(monkeypatch):
    for name in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_SERVICE_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")


async def send_traced(folder, endpoint):
    """Closing the server sends its spans."""
    async with serving(folder, otlp_traces_endpoint=endpoint) as client:
        headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "X-Request-Id": "traced"}
        assert await client.status(PATH, STORY, headers=headers) == 200


def check_spans(export):
    (of_resource,) = export.resource_spans
    assert {one.key: one.value.string_value for one in of_resource.resource.attributes}["service.name"] == "aserve"
    *phases, root = spans = of_resource.scope_spans[0].spans
    assert [span.name for span in spans] == ["queue", "prefill", "decode", "llm_request"]
    assert {span.trace_id.hex() for span in spans} == {TRACE_ID}
    assert (root.parent_span_id.hex(), {span.parent_span_id for span in phases}) == (PARENT_ID, {root.span_id})
    bounds = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [root.start_time_unix_nano, *bounds, root.end_time_unix_nano]
    assert moments == sorted(moments)
    attributes = {attribute.key: attribute.value for attribute in root.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 8
    assert attributes["http.request.header.x-request-id"].array_value.values[0].string_value == "traced"


async def test_traces_reach_a_collector_over_http(scripted_folder, otlp):
    exports, collector = asyncio.Queue(), web.Application()

    async def collect(request):
        exports.put_nowait(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()

    collector.router.add_post("/v1/traces", collect)
    async with hosting(collector) as address:
        await send_traced(scripted_folder, f"{address}/v1/traces")
    check_spans(exports.get_nowait())


async def test_traces_reach_a_collector_over_grpc(scripted_folder, otlp):
    grpc, exports = pytest.importorskip("grpc"), queue.SimpleQueue()
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            exports.put(request)
            return otlp.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as pool:
        collector = grpc.server(pool)
        service.add_TraceServiceServicer_to_server(Collector(), collector)
        port = collector.add_insecure_port("127.0.0.1:0")
        collector.start()
        try:
            await send_traced(scripted_folder, f"grpc://127.0.0.1:{port}")
        finally:
            collector.stop(0).wait()
    check_spans(exports.get_nowait())


def test_tracing_without_its_packages_is_refused_before_the_start(monkeypatch):
    def absent(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr("aserve.settings.server.version", absent)
    with pytest.raises(aserve.StartError, match="pip install opentelemetry-sdk"):
        aserve.Engine("m", enable_trace=True)
