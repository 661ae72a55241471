"""JSON replies, and errors in the shape that the route's clients expect."""

import logging

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.api.errors import NotFound, anthropic_error_body, error_body, status_of
from aserve.api.types import DONE
from aserve.errors import AserveError, EngineError

logger = logging.getLogger(__name__)


@web.middleware
async def json_for_unknown_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.match_info.http_exception:
        return error_response(request, NotFound(f"There is no route {request.path!r}."))
    return await handler(request)


def json_response(value: object, status: int = 200) -> web.Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json")


def _speaks_anthropic(request: web.Request) -> bool:
    return "/v1/messages" in request.path


def _for_client(error: Exception) -> Exception:
    if isinstance(error, AserveError):
        return error
    logger.error("A request failed.", exc_info=error)
    return EngineError(f"The request failed inside the server with {type(error).__name__}; the log has the details.")


def error_response(request: web.Request, error: Exception) -> web.Response:
    error = _for_client(error)
    return json_response(
        anthropic_error_body(error) if _speaks_anthropic(request) else error_body(error), status_of(error)
    )


def error_events(request: web.Request, error: Exception) -> bytes:
    error = _for_client(error)
    if _speaks_anthropic(request):
        return b"event: error\ndata: %b\n\n" % orjson.dumps(anthropic_error_body(error))
    return b"data: %b\n\n%b" % (orjson.dumps({"error": error_body(error)["error"]}), DONE)
