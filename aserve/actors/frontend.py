"""The frontend: the routes and their handlers. Each connection's handler reads its own mailbox."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.actors.service import Service
from aserve.api.dialects.anthropic import MessagesRequest, count_tokens
from aserve.api.dialects.chat import ChatCompletionRequest
from aserve.api.dialects.completions import CompletionRequest
from aserve.api.dialects.sglang import GenerateRequest
from aserve.api.errors import WrongMethod
from aserve.api.parsing.fields import Fields, invalid, parse_body
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest
from aserve.errors import RequestError
from aserve.http import info
from aserve.http.access import allow_origins, check_key
from aserve.http.body import read_body
from aserve.http.connections import ConnectionMonitor
from aserve.http.page import Page
from aserve.http.replies import error_response, json_for_unknown_routes, json_response
from aserve.http.sse import send_events
from aserve.http.tokens import detokenize, tokenize

Dialect = Callable[[Fields, ServedModel], ApiRequest]

_INLINE_BYTES = 2**16  # A larger body is checked in another thread.
_SMALL_REPLY_BYTES = 2**14  # Any socket takes this much at once.
_CLIENT_LEFT = 499
_DRAIN_POLL_SECONDS = 0.05


class Frontend:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._connections = ConnectionMonitor(service.settings.slow_client_timeout)
        self._live_handlers = 0

    def application(self) -> web.Application:
        app = web.Application()
        user = self._settings.api_key
        admin = self._settings.admin_api_key or user
        routes: list[tuple[str, str, Handler, str | None]] = [
            ("POST PUT", "/generate", partial(self._generate, GenerateRequest), user),
            ("POST", "/v1/completions", partial(self._generate, CompletionRequest), user),
            ("POST", "/v1/chat/completions", partial(self._generate, ChatCompletionRequest), user),
            ("POST", "/v1/messages", partial(self._generate, MessagesRequest), user),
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
        app.middlewares.append(json_for_unknown_routes)
        return app

    async def drain(self) -> None:
        """Refuse new requests, and give the live ones until the deadline to finish and to reach their clients."""
        deadline = time.monotonic() + self._settings.shutdown_timeout
        await self._service.drain()
        while (self._live_handlers or not self._connections.is_idle) and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _guarded(self, methods: list[str], handler: Handler, key: str | None) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method == "OPTIONS":
                return web.Response(status=204, headers={"Allow": ", ".join(methods)})
            self._live_handlers += 1
            try:
                check_key(request, key)
                if request.method not in methods:
                    raise WrongMethod(f"This route takes {' or '.join(methods)}, not {request.method}.")
                self._service.check_started()
                response = await handler(request)
            except ConnectionError:
                return web.Response(status=_CLIENT_LEFT)
            except Exception as error:
                return error_response(request, error)
            finally:
                self._live_handlers -= 1
            if (response.content_length or 0) > _SMALL_REPLY_BYTES and request.transport:
                self._connections.watch_until_sent(request.transport)
            return response

        return handle

    async def _generate(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        service, arrival_time = self._service, time.monotonic()
        service.check_serving()
        api_request = await self._parse_request(dialect, request)
        stream_interval = (
            (api_request.stream_interval or self._settings.stream_interval) if api_request.stream else math.inf
        )
        async with service.generate(api_request.inputs, stream_interval, arrival_time) as generation:
            with self._connections.watching(request.transport, generation):
                if api_request.stream:
                    return await send_events(request, api_request, generation, service.workers)
                deltas = await generation.whole()
        return json_response(await service.workers.serialize(api_request.serialize_response, deltas))

    async def _parse_request(self, dialect: Dialect, request: web.Request) -> ApiRequest:
        body, service = await read_body(request, self._settings), self._service
        # Rendering a template and compiling patterns can both be slow.
        if len(body) > _INLINE_BYTES or dialect in (ChatCompletionRequest, MessagesRequest) or b"stop_regex" in body:
            return await service.workers.run_text(lambda: dialect(parse_body(body), service.served))
        return dialect(parse_body(body), service.served)

    async def _compute(self, answer: Callable[[Fields, ServedModel], object], request: web.Request) -> web.Response:
        body, service = await read_body(request, self._settings), self._service
        run = service.workers.run_bulk if len(body) > _INLINE_BYTES else service.workers.run_text
        return json_response(await run(lambda: answer(parse_body(body), service.served)))

    async def _tokenize(self, request: web.Request) -> web.Response:
        return await self._compute(partial(tokenize, self._service.info), request)

    async def _models(self, request: web.Request) -> web.Response:
        return json_response(info.models(self._service.served, self._service.info, request.match_info.get("name")))

    async def _model_info(self, request: web.Request) -> web.Response:
        return json_response(info.model_info(self._service.served))

    async def _server_info(self, request: web.Request) -> web.Response:
        service = self._service
        return json_response(info.server_info(service.served, service.info, service.metrics, service.is_serving))

    async def _loads(self, request: web.Request) -> web.Response:
        return json_response(info.loads(self._service.metrics))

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
        body = parse_body(await read_body(request, self._settings))
        rid, everything = body.string("rid"), body.flag("abort_all")
        if not (rid or everything):
            raise RequestError("The request needs a rid, or abort_all.")
        self._service.abort("" if everything else rid)
        return web.Response()
