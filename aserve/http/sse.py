"""Sends a generation's output as server-sent events."""

import asyncio
from functools import partial

from aiohttp import HttpVersion11, web

from aserve.api.generation import Generation
from aserve.api.types import ApiRequest, Delta
from aserve.api.workers import Workers, is_heavy
from aserve.http.replies import error_events

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# Some clients split lines at these too. They occur only inside JSON strings, where an escape means the same.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


async def send_events(
    request: web.Request, api_request: ApiRequest, generation: Generation, workers: Workers
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    if request.version < HttpVersion11:  # Without chunks, only closing the connection marks the end.
        response.force_close()
    try:
        await response.prepare(request)
        is_plain = response.headers.get("Transfer-Encoding") == "chunked" and "Content-Encoding" not in response.headers
        write = (
            _write_if_light
            if any(gen_input.logprob_params or gen_input.repeats_prompt for gen_input in api_request.inputs)
            else _write_directly
        )
        while True:
            try:
                events = await workers.serialize(partial(_events, api_request), await generation.take())
                if generation.exhausted:
                    events += _on_one_line(api_request.serialize_end())
                    break
            except ConnectionError:
                raise
            except Exception as error:
                events = _on_one_line(error_events(request, error))
                break
            if events:
                await response.write(events)
                if is_plain and request.transport:  # The headers are certain to be out by now.
                    generation.direct_write = partial(write, request.transport, api_request, generation)
        await response.write_eof(events)
    except ConnectionError:
        response.force_close()
    finally:
        generation.direct_write = None
    return response


def _events(api_request: ApiRequest, deltas: list[Delta]) -> bytes:
    return _on_one_line(b"".join(map(api_request.serialize_delta, deltas)))


def _on_one_line(events: bytes) -> bytes:
    if not events.isascii():
        for line_break, escape in _LINE_BREAKS.items():
            events = events.replace(line_break, escape)
    return events


def _write_if_light(transport: asyncio.Transport, api_request: ApiRequest, generation: Generation) -> bool:
    return not is_heavy(generation.pending.values()) and _write_directly(transport, api_request, generation)


def _write_directly(transport: asyncio.Transport, api_request: ApiRequest, generation: Generation) -> bool:
    """Write one HTTP chunk to a client that keeps up, which costs less than waking its handler."""
    if transport.is_closing() or transport.get_write_buffer_size():
        return False
    try:
        deltas = generation.take_now()
        if events := _events(api_request, deltas):
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))
        generation.recycle(deltas)
    except Exception as error:
        generation.fail(error)
    return True
