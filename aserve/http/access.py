"""Who may call: API keys, and the origins of web pages."""

import hashlib
import hmac

from aiohttp import web

from aserve.api.errors import Forbidden, Unauthorized
from aserve.settings import Settings

Keys = str | tuple[str, ...] | None


def check_access(request: web.Request, access: str, settings: Settings) -> None:
    """`access` is that of a `Route`."""
    if access == "owner" and not (settings.admin_api_key or settings.allow_admin_without_key):
        raise Forbidden("This route changes the server, so it needs --admin-api-key or --allow-admin-without-key.")
    key = {"public": None, "user": settings.api_key}.get(access, settings.admin_api_key or settings.api_key)
    if key is not None and _matching_key(request, key) is None:
        raise Unauthorized("The API key is missing or wrong.")


def caller_of(request: web.Request, key: Keys) -> bytes:
    """A digest of the caller's key. A server that checks none may stand behind a gateway that passes them on."""
    used = _matching_key(request, key) if key else next(filter(None, _offered_keys(request)), None)
    return hashlib.sha256(_bytes(used or "")).digest()


def allow_origins(app: web.Application, settings: Settings) -> None:
    origins = {origin.rstrip("/") for origin in settings.allowed_origins}

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        response.headers.add("Vary", "Origin")
        if origin and (origin in origins or "*" in origins):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
            if request.method == "OPTIONS":
                response.headers["Access-Control-Allow-Methods"] = "GET, POST, PUT, DELETE"
                response.headers["Access-Control-Allow-Headers"] = request.headers.get(
                    "Access-Control-Request-Headers", ""
                )

    if origins:
        app.on_response_prepare.append(add_headers)


def _matching_key(request: web.Request, keys: str | tuple[str, ...]) -> str | None:
    offers = list(map(_bytes, _offered_keys(request)))
    valid = (keys,) if isinstance(keys, str) else keys
    return next((key for key in valid for offer in offers if hmac.compare_digest(offer, _bytes(key))), None)


def _offered_keys(request: web.Request) -> tuple[str, str]:
    """OpenAI's clients send a bearer token, Anthropic's a header of their own."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
