"""Sends a generation's output as server-sent events."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import HttpVersion11, web

from aserve.api.output_collector import OutputCollector
from aserve.api.types import ApiRequest, Delta
from aserve.api.workers import Workers, is_heavy
from aserve.http.request_id import REQUEST_ID

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# Some clients split lines at these too. They occur only inside JSON strings, where an escape means the same.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


async def send_events(
    request: web.Request,
    request_id: str,
    api_request: ApiRequest,
    collector: OutputCollector,
    workers: Workers,
    report: Callable[[Exception], Exception],
) -> web.StreamResponse:
    """`report` hears of a failure, and returns the error that the client is to see."""
    response = web.StreamResponse(headers={**_HEADERS, REQUEST_ID: request_id})
    if request.version < HttpVersion11:  # Without chunks, only closing the connection marks the end.
        response.force_close()
    try:
        await response.prepare(request)
        # A direct write bypasses aiohttp, so it must be able to frame the bytes as aiohttp would.
        is_plain = response.headers.get("Transfer-Encoding") == "chunked" and "Content-Encoding" not in response.headers
        may_be_heavy = any(gen_input.logprob_params or gen_input.repeats_prompt for gen_input in api_request.inputs)
        write = _write_if_light if may_be_heavy else _write_directly
        while True:
            try:
                events = await workers.serialize(partial(_serialize, api_request), await collector.take())
                if collector.is_exhausted:
                    events += _escape_line_breaks(api_request.serialize_end())
                    break
            except ConnectionError:
                raise
            except Exception as error:
                events = _escape_line_breaks(api_request.serialize_error(report(error)))
                break
            if events:
                await response.write(events)
                if is_plain and request.transport:  # The headers are certain to be out by now.
                    collector.set_direct_write(partial(write, request.transport, api_request, collector))
        await response.write_eof(events)
    except ConnectionError:
        response.force_close()
    finally:
        collector.set_direct_write(None)
    return response


def _serialize(api_request: ApiRequest, deltas: list[Delta]) -> bytes:
    return _escape_line_breaks(b"".join(map(api_request.serialize_delta, deltas)))


def _escape_line_breaks(events: bytes) -> bytes:
    if not events.isascii():
        for line_break, escape in _LINE_BREAKS.items():
            events = events.replace(line_break, escape)
    return events


def _write_if_light(transport: asyncio.Transport, api_request: ApiRequest, collector: OutputCollector) -> bool:
    return not is_heavy(collector.peek()) and _write_directly(transport, api_request, collector)


def _write_directly(transport: asyncio.Transport, api_request: ApiRequest, collector: OutputCollector) -> bool:
    """Write one HTTP chunk to a client that keeps up, which costs less than waking its handler."""
    if transport.is_closing() or transport.get_write_buffer_size():
        return False
    try:
        deltas = collector.take_nowait()
        if events := _serialize(api_request, deltas):
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))
        collector.recycle(deltas)
    except Exception as error:
        collector.fail(error)
    return True
