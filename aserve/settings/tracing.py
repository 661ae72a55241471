"""Whether and how traces can be sent. It imports nothing of OpenTelemetry, which is optional."""

import os
from importlib.metadata import PackageNotFoundError, version
from urllib.parse import urlsplit

from aserve.errors import StartError

_PACKAGES = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-grpc", "opentelemetry-exporter-otlp-proto-http")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def check_tracing(endpoint: str | None) -> None:
    try:
        for package in _PACKAGES:
            version(package)
    except PackageNotFoundError:
        raise StartError(f"Traces need OpenTelemetry: pip install {' '.join(_PACKAGES)}.") from None
    is_grpc = uses_grpc(endpoint)
    if endpoint is None:
        return
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_valid = bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if is_grpc and not (is_valid and url.scheme in ("", "grpc", "http", "https") and not url.path.strip("/")):
        raise StartError(
            f"--otlp-traces-endpoint must be HOST:PORT for gRPC, or a URL that ends in /v1/traces, not {endpoint!r}."
        )
    if not is_grpc and not (is_valid and url.scheme in ("http", "https")):
        raise StartError(f"--otlp-traces-endpoint must be a URL for traces over HTTP, not {endpoint!r}.")


def uses_grpc(endpoint: str | None) -> bool:
    """OpenTelemetry's own variables outrank the endpoint's form."""
    for name in _PROTOCOL_VARIABLES:
        if protocol := os.environ.get(name, "").strip().lower():
            if protocol not in ("grpc", "http/protobuf"):
                raise StartError(f"{name} must be grpc or http/protobuf, not {protocol!r}.")
            return protocol == "grpc"
    return not (endpoint and endpoint.endswith("/v1/traces"))
