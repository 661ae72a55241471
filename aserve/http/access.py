"""Who may call: API keys, and the origins of web pages."""

import hmac

from aiohttp import web

from aserve.api.errors import Unauthorized
from aserve.settings import Settings


def check_key(request: web.Request, key: str | None) -> None:
    """OpenAI's clients send a bearer token, Anthropic's a header of their own."""
    if key is None:
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    if not any(hmac.compare_digest(_bytes(offer), _bytes(key)) for offer in offers):
        raise Unauthorized("The API key is missing or wrong.")


def allow_origins(app: web.Application, settings: Settings) -> None:
    origins = {origin.rstrip("/") for origin in settings.allowed_origins}

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        response.headers.add("Vary", "Origin")
        if origin and (origin in origins or "*" in origins):
            response.headers["Access-Control-Allow-Origin"] = origin
            if request.method == "OPTIONS":
                response.headers["Access-Control-Allow-Methods"] = "GET, POST, PUT"
                response.headers["Access-Control-Allow-Headers"] = request.headers.get(
                    "Access-Control-Request-Headers", ""
                )

    if origins:
        app.on_response_prepare.append(add_headers)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
