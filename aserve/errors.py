"""The errors that aserve raises on purpose. Each message is one sentence meant for the user."""


class AserveError(Exception):
    """Base of every error below."""


class StartError(AserveError):
    """The settings, the checkpoint or the machine rule out serving."""


class RequestError(AserveError, ValueError):
    """One request is invalid. Nothing else is affected."""


class EngineError(AserveError):
    """The engine has stopped, or could not finish a valid request."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in a sentence."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
