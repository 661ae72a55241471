"""Reads a request's body under our limits, not the host application's."""

import asyncio

from aiohttp import web

from aserve.api.errors import TooLarge, TooSlow
from aserve.errors import RequestError
from aserve.settings.server import Settings

_MIN_TIMEOUT = 1.0  # Seconds. Even a fast client's body comes in pieces.


async def read_body(request: web.Request, settings: Settings) -> bytes:
    limit, timeout = settings.max_body_size, max(settings.slow_client_timeout, _MIN_TIMEOUT)
    if request.content.at_eof():  # The body is empty, or a host's middleware has read it.
        chunks = [await request.read()]
        size = len(chunks[0])
    else:
        chunks, size = [], 0
        try:
            while max(size, request.content_length or 0) <= limit and (chunk := await _next_chunk(request, timeout)):
                chunks.append(chunk)
                size += len(chunk)
        except TimeoutError:
            raise TooSlow(f"The body stopped coming for {timeout:g} s (--slow-client-timeout).") from None
        except web.RequestPayloadError as error:
            raise RequestError(f"The body cannot be read: {' '.join(str(error).split())}") from None
    if max(size, request.content_length or 0) > limit:
        raise TooLarge(f"The body is larger than {limit} bytes (--max-body-size).")
    return b"".join(chunks)


async def _next_chunk(request: web.Request, timeout: float) -> bytes:
    if request.content.is_eof():  # Usually the whole body has arrived, and then no timer is needed.
        return await request.content.readany()
    async with asyncio.timeout(timeout):
        return await request.content.readany()
