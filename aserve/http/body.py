"""Reads a request's body under our limits, not the host application's."""

import asyncio

from aiohttp import web

from aserve.api.budgets import BYTES_PER_BODY_BYTE, Lease
from aserve.api.errors import TooLarge, TooSlow
from aserve.errors import RequestError
from aserve.settings.server import Settings

MIN_TIMEOUT = 1.0  # Seconds. Even a fast client's request comes in pieces.
_MIN_BYTES_PER_SECOND = 1024  # Otherwise a byte now and then would hold a connection for ever.


async def read_body(request: web.Request, settings: Settings, lease: Lease) -> bytes:
    """Memory is charged as the bytes arrive, so that a mere Content-Length cannot claim it."""
    limit, timeout = settings.max_body_size, max(settings.slow_client_timeout, MIN_TIMEOUT)

    def check_size(size: int) -> None:
        if size > limit:
            raise TooLarge(f"The body is larger than {limit} bytes (--max-body-size).")

    if request.content.at_eof():  # The body is empty, or a host's middleware has read it.
        body = await request.read()
        check_size(len(body))
        lease.grow(len(body) * BYTES_PER_BODY_BYTE, "its body")
        return body
    check_size(request.content_length or 0)
    loop, chunks, size = asyncio.get_running_loop(), [], 0
    deadline = loop.time() + timeout
    try:
        while chunk := await _next_chunk(request, deadline):
            size += len(chunk)
            check_size(size)
            lease.grow(len(chunk) * BYTES_PER_BODY_BYTE, "its body")
            chunks.append(chunk)
            deadline = min(deadline + len(chunk) / _MIN_BYTES_PER_SECOND, loop.time() + timeout)
    except TimeoutError:
        raise TooSlow(f"The body stopped coming, or fell behind, for {timeout:g} s (--slow-client-timeout).") from None
    except web.RequestPayloadError as error:
        raise RequestError(f"The body cannot be read: {' '.join(str(error).split())}") from None
    return b"".join(chunks)


async def _next_chunk(request: web.Request, deadline: float) -> bytes:
    if request.content.is_eof():  # Usually the whole body has arrived, and then no timer is needed.
        return await request.content.readany()
    async with asyncio.timeout_at(deadline):
        return await request.content.readany()
