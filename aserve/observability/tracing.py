"""OpenTelemetry traces. A sample's spans are made once it has ended, so that tracing costs nothing per token."""

import os
import time
from collections.abc import Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aserve.api.types import RequestContext, Sample
from aserve.errors import StartError

_EXPORT_SECONDS = 2  # A collector that is down delays the shutdown by this much.


class Tracer:
    """It has its own provider, and leaves a host application's global one alone."""

    def __init__(self, endpoint: str | None, model_name: str) -> None:
        self._model_name = model_name
        resource = Resource.create({} if "OTEL_SERVICE_NAME" in os.environ else {SERVICE_NAME: "aserve"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_make_exporter(endpoint, os.environ)))
        self._tracer = self._provider.get_tracer("aserve")

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def record(
        self,
        context: RequestContext,
        sample: Sample,
        reason: str,
        tokens: int,
        times: tuple[float, float | None, float],
    ) -> None:
        """`times` are those of its admission, its first output if it had one, and its end, on the monotonic clock."""
        admitted, first_output, ended = times
        offset = time.time_ns() - time.monotonic_ns()

        def nanoseconds(moment: float) -> int:
            return offset + int(moment * 1e9)

        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(context.trace_headers),
            SpanKind.SERVER,
            attributes={
                "gen_ai.response.id": sample.rid,
                "gen_ai.response.model": self._model_name,
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": len(sample.prompt),
                "gen_ai.usage.cache_read.input_tokens": sample.prefill.cached_tokens,
                "gen_ai.usage.output_tokens": tokens,
                "http.request.header.x-request-id": [context.id] if context.id else [],
            },
            start_time=nanoseconds(context.arrival_time),
        )
        if first_output is None:  # The engine tells when a request left the queue only with its first output.
            phases = [("queue", admitted, ended)]
        else:
            started = min(admitted + sample.prefill.queue_seconds, first_output)
            phases = [
                ("queue", admitted, started),
                ("prefill", started, first_output),
                ("decode", first_output, ended),
            ]
        for name, start, end in phases:
            phase = self._tracer.start_span(name, set_span_in_context(span), start_time=nanoseconds(start))
            phase.end(nanoseconds(end))
        if reason == "error":
            span.set_status(StatusCode.ERROR)
        span.end(nanoseconds(ended))


def _make_exporter(endpoint: str | None, environment: Mapping[str, str]) -> SpanExporter:
    """Without an endpoint, the exporters read OpenTelemetry's own variables."""
    protocol = environment.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environment.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = protocol or ("http/protobuf" if endpoint and endpoint.endswith("/v1/traces") else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        insecure = not endpoint.startswith("https://") if endpoint else None
        return GrpcExporter(endpoint, insecure, timeout=_EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        if endpoint and not endpoint.startswith(("http://", "https://")):
            raise StartError(f"--otlp-traces-endpoint must be a URL for traces over HTTP, not {endpoint!r}.")
        return HttpExporter(endpoint, timeout=_EXPORT_SECONDS)
    raise StartError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, not {protocol!r}.")
