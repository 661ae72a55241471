"""The lines of --log-requests. Whatever a client wrote is quoted, so it cannot forge a line."""

import dataclasses
import json
import logging
from datetime import UTC, datetime

from aserve.api.types import Sample
from aserve.messages import Request
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_SHORT_CHARS = 2048


def print_bare_lines() -> None:
    """For the command: a line of JSON must not begin with the time and level that its other lines have."""
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def log_start(settings: Settings, request_id: str, sample: Sample, request: Request) -> None:
    if not settings.log_requests:
        return
    level = settings.log_requests_level
    line = f"Request {sample.rid!r} starts: {len(sample.prompt)} prompt tokens"
    fields: dict[str, object] = {"rid": sample.rid, "prompt_tokens": len(sample.prompt)}
    if level >= 1:
        line += f", {request.sampling}"
        fields["sampling_params"] = dataclasses.asdict(request.sampling)
    if level >= 2:
        prompt = sample.input.prompt
        text = prompt if isinstance(prompt, str) else str(list(prompt))
        if level == 2 and len(text) > _SHORT_CHARS:
            text = f"{text[: _SHORT_CHARS // 2]} ... {text[-_SHORT_CHARS // 2 :]}"
        line += f", prompt {repr(text) if isinstance(prompt, str) else text}"
        fields["prompt"] = text
    _write(settings, "request.started", request_id, line, fields)


def log_end(settings: Settings, request_id: str, sample: Sample, reason: str, tokens: int, seconds: float) -> None:
    if not settings.log_requests:
        return
    cached = sample.prefill.cached_tokens
    fields = {
        "rid": sample.rid,
        "finish_reason": reason,
        "prompt_tokens": len(sample.prompt),
        "cached_tokens": cached,
        "completion_tokens": tokens,
        "queue_seconds": round(sample.prefill.queue_seconds, 6),
        "seconds": round(seconds, 6),
    }
    line = f"Request {sample.rid!r} ends: {reason}, {tokens} tokens, {cached} cached, {seconds:.3f} s"
    _write(settings, "request.finished", request_id, line, fields)


def log_refusal(settings: Settings, request_id: str, route: str, status: int, message: str) -> None:
    if settings.log_requests:
        message = message[:_SHORT_CHARS]
        line = f"Request to {route} gets {status}: {message!r}"
        _write(settings, "request.refused", request_id, line, {"route": route, "status": status, "message": message})


def _write(settings: Settings, event: str, request_id: str, line: str, fields: dict[str, object]) -> None:
    if settings.log_requests_format == "json":
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, "request_id": request_id or None, **fields}, default=sorted)
    elif request_id:
        line += f", X-Request-Id {request_id!r}"
    logger.info(line)
