"""The errors that have an HTTP status of their own, and how they look on the wire."""

from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from aserve.errors import EngineError, RequestError

DONE = b"data: [DONE]\n\n"


class Unauthorized(RequestError):
    pass


class Forbidden(RequestError):
    pass


class NotFound(RequestError):
    pass


class WrongMethod(RequestError):
    pass


class TooSlow(RequestError):
    pass


class TooLarge(RequestError):
    pass


class Unavailable(EngineError):
    """The server is starting, full, stopping or dead; another replica may serve the request."""


class DeadlineExceeded(EngineError, TimeoutError):
    pass


class _Kind(NamedTuple):
    status: int
    openai_type: str
    anthropic_type: str


# An error takes the first entry of which it is an instance.
_KINDS: dict[type[Exception], _Kind] = {
    Unauthorized: _Kind(401, "AuthenticationError", "authentication_error"),
    Forbidden: _Kind(403, "PermissionDeniedError", "permission_error"),
    NotFound: _Kind(404, "NotFoundError", "not_found_error"),
    WrongMethod: _Kind(405, "MethodNotAllowedError", "invalid_request_error"),
    TooSlow: _Kind(408, "RequestTimeoutError", "timeout_error"),
    TooLarge: _Kind(413, "RequestTooLargeError", "request_too_large"),
    RequestError: _Kind(400, "BadRequestError", "invalid_request_error"),
    Unavailable: _Kind(503, "ServiceUnavailableError", "overloaded_error"),
    DeadlineExceeded: _Kind(504, "GatewayTimeoutError", "timeout_error"),
    Exception: _Kind(500, "InternalServerError", "api_error"),
}


def _kind(error: Exception) -> _Kind:
    return next(kind for error_type, kind in _KINDS.items() if isinstance(error, error_type))


def _message(error: Exception) -> str:
    return str(error).encode(errors="replace").decode()


def status_of(error: Exception) -> int:
    return _kind(error).status


def openai_error(error: Exception) -> dict[str, Any]:
    """SGLang's clients read the flat fields, OpenAI's the nested ones."""
    status, name, _ = _kind(error)
    details = {"message": _message(error), "type": name, "param": None, "code": status}
    return {"object": "error", **details, "error": "Unauthorized" if status == 401 else details}


def openai_error_events(error: Exception) -> bytes:
    return b"data: %b\n\n%b" % (orjson.dumps({"error": openai_error(error)["error"]}), DONE)


def anthropic_error(error: Exception) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _kind(error).anthropic_type, "message": _message(error)}}


ErrorFormat = Callable[[Exception], dict[str, Any]]
"""Makes the JSON of an error response."""
