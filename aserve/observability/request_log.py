"""The lines of --log-requests. Whatever a client wrote is quoted, so it cannot forge a line."""

import logging

from aserve.api.types import Sample
from aserve.messages import Request
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_SHORT_CHARS = 2048


def log_start(settings: Settings, sample: Sample, request: Request) -> None:
    if not settings.log_requests:
        return
    level = settings.log_requests_level
    line = f"Request {sample.rid!r} starts: {len(sample.prompt)} prompt tokens"
    if level >= 1:
        line += f", {request.sampling}"
    if level >= 2:
        given = sample.input.prompt
        prompt = repr(given if isinstance(given, str) else list(given))
        if level == 2 and len(prompt) > _SHORT_CHARS:
            prompt = f"{prompt[: _SHORT_CHARS // 2]} ... {prompt[-_SHORT_CHARS // 2 :]}"
        line += f", prompt {prompt}"
    logger.info(line)


def log_end(settings: Settings, sample: Sample, reason: str, tokens: int, seconds: float) -> None:
    if settings.log_requests:
        cached = sample.prefill.cached_tokens
        logger.info("Request %r ends: %s, %d tokens, %d cached, %.3f s", sample.rid, reason, tokens, cached, seconds)
