"""The id by which a client, a gateway and our log know the same request."""

import os

from aiohttp import web

from aserve.api.budgets import MAX_CHARS

REQUEST_ID = "X-Request-Id"


def request_id_of(request: web.Request) -> str:
    """The client's, if a header can echo it; otherwise a new one. Unlike a `rid` it may repeat, as a retry's does."""
    given = request.headers.get(REQUEST_ID, "")
    return given if 0 < len(given) <= MAX_CHARS and given.isprintable() else os.urandom(16).hex()
