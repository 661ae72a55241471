"""The frontend: routes, bodies, errors and event streams. Each connection's handler reads its own mailbox."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

import orjson
from aiohttp import web

from aserve.actors.access import allow_origins, check_key
from aserve.actors.connections import ConnectionWatch
from aserve.actors.page import Page
from aserve.actors.service import Service
from aserve.actors.stream import send_events
from aserve.api import info
from aserve.api.anthropic import Messages, count_tokens
from aserve.api.chat import ChatCompletions
from aserve.api.completions import Completions
from aserve.api.errors import NotFound, TooLarge, WrongMethod, anthropic_error_body, error_body, status_of
from aserve.api.fields import Fields, invalid, parse_body
from aserve.api.job import DONE, Call
from aserve.api.native import Generate
from aserve.api.served import Served
from aserve.api.tokens import detokenize, tokenize
from aserve.errors import AserveError, EngineError, RequestError

logger = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Dialect = Callable[[Fields, Served], Call]

_INLINE_BYTES = 2**16  # A larger body is checked in another thread.
_CLIENT_LEFT = 499


class Frontend:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._connections = ConnectionWatch(service.settings.slow_client_timeout)

    def application(self) -> web.Application:
        app = web.Application()
        user = self._settings.api_key
        admin = self._settings.admin_api_key or user
        routes: list[tuple[str, str, Handler, str | None]] = [
            ("POST PUT", "/generate", partial(self._generate, Generate), user),
            ("POST", "/v1/completions", partial(self._generate, Completions), user),
            ("POST", "/v1/chat/completions", partial(self._generate, ChatCompletions), user),
            ("POST", "/v1/messages", partial(self._generate, Messages), user),
            ("POST", "/v1/messages/count_tokens", partial(self._compute, count_tokens), user),
            ("POST", "/tokenize /v1/tokenize", self._tokenize, user),
            ("POST", "/detokenize /v1/detokenize", partial(self._compute, detokenize), user),
            ("GET", "/v1/models /v1/models/{name:.+}", self._models, user),
            ("GET", "/model_info /get_model_info", self._model_info, user),
            ("GET", "/server_info /get_server_info", self._server_info, user),
            ("GET", "/v1/loads", self._loads, user),
            ("GET POST", "/flush_cache", self._flush_cache, admin),
            ("POST", "/abort_request", self._abort, admin),
            ("GET HEAD", "/health /health_generate /ready", self._health, None),
            ("GET", "/metrics", self._metrics, None),
        ]
        for methods, paths, handler, key in routes:
            for path in paths.split():
                app.router.add_route("*", path, self._guarded(methods.split(), handler, key))
        page = self._guarded(["GET", "HEAD"], Page().handle, None)
        for path in ("/", ""):  # The latter is a mount prefix without its slash.
            app.router.add_route("*", path, page)
        allow_origins(app, self._settings)
        app.middlewares.append(_json_for_unknown_routes)
        return app

    def _guarded(self, methods: list[str], handler: Handler, key: str | None) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method == "OPTIONS":
                return web.Response(status=204, headers={"Allow": ", ".join(methods)})
            try:
                check_key(request, key)
                if request.method not in methods:
                    raise WrongMethod(f"This route takes {' or '.join(methods)}, not {request.method}.")
                self._service.check_started()
                return await handler(request)
            except ConnectionError:
                return web.Response(status=_CLIENT_LEFT)
            except Exception as error:
                return _error_response(request, error)

        return handle

    async def _generate(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        service, arrived = self._service, time.monotonic()
        service.check_serving()
        call = await self._read_call(dialect, request)
        interval = (call.interval or self._settings.stream_interval) if call.stream else math.inf
        async with service.generate(call.jobs, interval, arrived) as generation:
            with self._connections.watching(request.transport, generation):
                if call.stream:
                    return await send_events(
                        request, call, generation, service.workers, partial(_error_events, request)
                    )
                deltas = await generation.whole()
        return _json(await service.workers.word(call.whole, deltas))

    async def _read_call(self, dialect: Dialect, request: web.Request) -> Call:
        body, service = await self._read(request), self._service
        if len(body) > _INLINE_BYTES or dialect in (ChatCompletions, Messages):  # These render a template.
            return await service.workers.text(lambda: dialect(parse_body(body), service.served))
        return dialect(parse_body(body), service.served)

    async def _read(self, request: web.Request) -> bytes:
        """The body, under our limit rather than the host application's."""
        limit = self._settings.max_body_size
        if request.content.at_eof():  # It is empty, or a host's middleware has read it.
            chunks = [await request.read()]
            size = len(chunks[0])
        else:
            chunks, size = [], 0
            try:
                while max(size, request.content_length or 0) <= limit and (chunk := await request.content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
            except web.RequestPayloadError as error:
                raise RequestError(f"The body cannot be read: {' '.join(str(error).split())}") from None
        if max(size, request.content_length or 0) > limit:
            raise TooLarge(f"The body is larger than {limit} bytes (--max-body-size).")
        return b"".join(chunks)

    async def _compute(self, answer: Callable[[Fields, Served], object], request: web.Request) -> web.Response:
        body, service = await self._read(request), self._service
        return _json(await service.workers.text(lambda: answer(parse_body(body), service.served)))

    async def _tokenize(self, request: web.Request) -> web.Response:
        return await self._compute(partial(tokenize, self._service.info), request)

    async def _models(self, request: web.Request) -> web.Response:
        return _json(info.models(self._service.served, self._service.info, request.match_info.get("name")))

    async def _model_info(self, request: web.Request) -> web.Response:
        return _json(info.model_info(self._service.served))

    async def _server_info(self, request: web.Request) -> web.Response:
        service = self._service
        return _json(info.server_info(service.served, service.info, service.metrics, service.is_serving))

    async def _loads(self, request: web.Request) -> web.Response:
        return _json(info.loads(self._service.metrics))

    async def _metrics(self, request: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._service.metrics.exposition(), headers={"Content-Type": content_type})

    async def _health(self, request: web.Request) -> web.Response:
        self._service.check_healthy()
        return web.Response()

    async def _flush_cache(self, request: web.Request) -> web.Response:
        given = request.query.get("timeout", "0")
        try:
            timeout = float(given)
        except ValueError:
            timeout = math.nan
        if not 0 <= timeout < math.inf:
            raise invalid("timeout", "a number of seconds", given)
        if await self._service.flush_cache(timeout):
            return web.Response(text="Cache flushed.\n")
        return web.Response(status=400, text="The cache was not flushed, because requests are running.\n")

    async def _abort(self, request: web.Request) -> web.Response:
        body = parse_body(await self._read(request))
        rid, everything = body.string("rid"), body.flag("abort_all")
        if not (rid or everything):
            raise RequestError("The request needs a rid, or abort_all.")
        self._service.abort("" if everything else rid)
        return web.Response()


@web.middleware
async def _json_for_unknown_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.match_info.http_exception:
        return _error_response(request, NotFound(f"There is no route {request.path!r}."))
    return await handler(request)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")


def _speaks_anthropic(request: web.Request) -> bool:
    return "/v1/messages" in request.path


def _for_client(error: Exception) -> Exception:
    if isinstance(error, AserveError):
        return error
    logger.error("A request failed.", exc_info=error)
    return EngineError(f"The request failed inside the server with {type(error).__name__}; the log has the details.")


def _error_response(request: web.Request, error: Exception) -> web.Response:
    error = _for_client(error)
    return _json(anthropic_error_body(error) if _speaks_anthropic(request) else error_body(error), status_of(error))


def _error_events(request: web.Request, error: Exception) -> bytes:
    error = _for_client(error)
    if _speaks_anthropic(request):
        return b"event: error\ndata: %b\n\n" % orjson.dumps(anthropic_error_body(error))
    return b"data: %b\n\n%b" % (orjson.dumps({"error": error_body(error)["error"]}), DONE)
