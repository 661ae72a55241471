"""JSON replies, and errors in the shape that the route's clients expect."""

import logging
from collections.abc import Sequence

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from aserve.api.errors import ErrorFormat, NotFound, openai_error, status_of
from aserve.errors import AserveError, EngineError
from aserve.http.routes import Route

logger = logging.getLogger(__name__)


def json_response(value: object, status: int = 200) -> web.Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json")


def error_response(error: Exception, errors: ErrorFormat) -> web.Response:
    error = for_client(error)
    return json_response(errors(error), status_of(error))


def not_found_middleware(routes: Sequence[Route]) -> Middleware:
    """Answers an unknown path in JSON. One below a route, like /v1/messages/batches, gets that route's error shape."""
    parents = {f"{path}/": route.errors for route in routes for path in route.paths if path.strip("/")}

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.match_info.http_exception:
            return await handler(request)
        errors = next((errors for parent, errors in parents.items() if parent in request.path), openai_error)
        return error_response(NotFound(f"There is no route {request.path!r}."), errors)

    return middleware


def for_client(error: Exception) -> Exception:
    """An unexpected error may quote the server's internals, so its text goes only to the log."""
    if isinstance(error, AserveError):
        return error
    logger.error("A request failed.", exc_info=error)
    return EngineError(f"The request failed inside the server with {type(error).__name__}; the log has the details.")
