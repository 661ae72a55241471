"""Reads a request's body under our limit, not the host application's."""

from aiohttp import web

from aserve.api.errors import TooLarge
from aserve.errors import RequestError


async def read_body(request: web.Request, limit: int) -> bytes:
    if request.content.at_eof():  # It is empty, or a host's middleware has read it.
        chunks = [await request.read()]
        size = len(chunks[0])
    else:
        chunks, size = [], 0
        try:
            while max(size, request.content_length or 0) <= limit and (chunk := await request.content.readany()):
                chunks.append(chunk)
                size += len(chunk)
        except web.RequestPayloadError as error:
            raise RequestError(f"The body cannot be read: {' '.join(str(error).split())}") from None
    if max(size, request.content_length or 0) > limit:
        raise TooLarge(f"The body is larger than {limit} bytes (--max-body-size).")
    return b"".join(chunks)
