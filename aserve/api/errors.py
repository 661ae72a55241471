"""The errors that have an HTTP status of their own, and how they look on the wire."""

from typing import Any

from aserve.errors import EngineError, RequestError


class Unauthorized(RequestError):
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


# The status, OpenAI's type and Anthropic's type. The first match counts.
_KINDS: dict[type[Exception], tuple[int, str, str]] = {
    Unauthorized: (401, "AuthenticationError", "authentication_error"),
    NotFound: (404, "NotFoundError", "not_found_error"),
    WrongMethod: (405, "MethodNotAllowedError", "invalid_request_error"),
    TooSlow: (408, "RequestTimeoutError", "timeout_error"),
    TooLarge: (413, "RequestTooLargeError", "request_too_large"),
    RequestError: (400, "BadRequestError", "invalid_request_error"),
    Unavailable: (503, "ServiceUnavailableError", "overloaded_error"),
    Exception: (500, "InternalServerError", "api_error"),
}


def _kind(error: Exception) -> tuple[int, str, str]:
    return next(kind for error_type, kind in _KINDS.items() if isinstance(error, error_type))


def _message(error: Exception) -> str:
    return str(error).encode(errors="replace").decode()


def status_of(error: Exception) -> int:
    return _kind(error)[0]


def error_body(error: Exception) -> dict[str, Any]:
    """SGLang's clients read the flat fields, OpenAI's the nested ones."""
    status, name, _ = _kind(error)
    details = {"message": _message(error), "type": name, "param": None, "code": status}
    return {"object": "error", **details, "error": "Unauthorized" if status == 401 else details}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _kind(error)[2], "message": _message(error)}}
