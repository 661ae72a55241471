"""JSON replies, and errors in the shape that the route's clients expect."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from aserve.api.errors import ErrorFormat, NotFound, openai_error, status_of
from aserve.errors import AserveError, EngineError, RequestError
from aserve.http.routes import Route

logger = logging.getLogger(__name__)

_PIECE_BYTES = 2**20
_RETRY_AFTER_SECONDS = "1"


def json_response(value: object, status: int = 200) -> web.Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    if len(body) <= _PIECE_BYTES:
        return web.Response(body=body, status=status, content_type="application/json")
    headers = {"Content-Length": str(len(body)), "Content-Type": "application/json"}
    return web.Response(body=_pieces(body), status=status, headers=headers)


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    """Given a body whole, aiohttp and the transport would each copy it."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]


def error_response(error: Exception, errors: ErrorFormat) -> web.Response:
    response = json_response(errors(error), status_of(error))
    if response.status == 503:
        response.headers["Retry-After"] = _RETRY_AFTER_SECONDS
    return response


def not_found_middleware(
    routes: Sequence[Route], refuse: Callable[[web.Request, Exception, ErrorFormat], web.Response]
) -> Middleware:
    """Answers an unknown path in JSON. One below a route, like /v1/messages/batches, gets that route's error shape."""
    parents = {f"{path}/": route.errors for route in routes for path in route.paths if path.strip("/")}

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.match_info.http_exception:
            return await handler(request)
        errors = next((errors for parent, errors in parents.items() if parent in request.path), openai_error)
        return refuse(request, NotFound(f"There is no route {request.path!r}."), errors)

    return middleware


def for_client(error: Exception) -> Exception:
    """An unexpected error may quote the server's internals, so its text goes only to the log."""
    if isinstance(error, AserveError):
        return error
    if isinstance(error, RecursionError):  # Only a client's JSON, schemas and arguments nest without a bound.
        return RequestError("A value in the request is nested too deeply.")
    logger.error("A request failed.", exc_info=error)
    return EngineError(f"The request failed inside the server with {type(error).__name__}; the log has the details.")
