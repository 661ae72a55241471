"""The frontend: the routes and their handlers. A generating handler reads its request's `OutputCollector`."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.actors.service import Service
from aserve.api.dialects.anthropic import count_tokens
from aserve.api.dialects.responses.request import ResponseRequest
from aserve.api.dialects.responses.store import ResponseStore
from aserve.api.errors import WrongMethod, anthropic_error
from aserve.api.parsing.fields import Fields, invalid, parse_body
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest
from aserve.errors import RequestError
from aserve.http import info
from aserve.http.access import allow_origins, caller_of, check_key
from aserve.http.body import read_body
from aserve.http.connections import ConnectionMonitor
from aserve.http.page import Page
from aserve.http.replies import error_response, json_response, not_found_middleware
from aserve.http.routes import GENERATION_ROUTES, GenerationRoute, Route
from aserve.http.sse import send_events
from aserve.http.tokens import detokenize, tokenize

_RESPONSES = "/v1/responses"
_INLINE_BYTES = 2**16  # A larger body is parsed in a worker thread.
_SMALL_REPLY_BYTES = 2**14  # A socket's buffer takes this much at once, so such a reply cannot stall.
_CLIENT_LEFT = 499  # nginx's status for this; only a host's access log sees it.
_DRAIN_POLL_SECONDS = 0.05


class Frontend:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._connections = ConnectionMonitor(service.settings.slow_client_timeout)
        self._responses = ResponseStore(service.settings.response_store_size)
        self._live_handlers = 0

    def application(self) -> web.Application:
        app = web.Application()
        routes = self._routes()
        for route in routes:
            handler = self._guarded(route)
            for path in route.paths:
                app.router.add_route("*", path, handler)  # Any method, so that a wrong one gets the route's own 405.
        allow_origins(app, self._settings)
        app.middlewares.append(not_found_middleware(routes))
        return app

    async def drain(self) -> None:
        """Refuse new requests, and give the live ones until the deadline to finish and to reach their clients."""
        deadline = time.monotonic() + self._settings.shutdown_timeout
        await self._service.drain()
        while (self._live_handlers or not self._connections.is_idle) and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _routes(self) -> list[Route]:
        generating = [
            Route(route.methods, [route.path], partial(self._generate, route), errors=route.errors)
            for route in GENERATION_ROUTES
        ]
        return [
            *generating,
            Route(["POST"], [_RESPONSES], self._create_response),
            Route(["GET", "DELETE"], [_RESPONSES + "/{id}"], self._stored_response),
            Route(["POST"], ["/v1/messages/count_tokens"], self._count_tokens, errors=anthropic_error),
            Route(["POST"], ["/tokenize", "/v1/tokenize"], self._tokenize),
            Route(["POST"], ["/detokenize", "/v1/detokenize"], self._detokenize),
            Route(["GET"], ["/v1/models", "/v1/models/{name:.+}"], self._models),
            Route(["GET"], ["/model_info", "/get_model_info"], self._model_info),
            Route(["GET"], ["/server_info", "/get_server_info"], self._server_info),
            Route(["GET"], ["/v1/loads"], self._loads),
            Route(["GET", "POST"], ["/flush_cache"], self._flush_cache, access="admin"),
            Route(["POST"], ["/abort_request"], self._abort, access="admin"),
            Route(["GET", "HEAD"], ["/health", "/health_generate", "/ready"], self._health, access="public"),
            Route(["GET"], ["/metrics"], self._metrics, access="public"),
            # The empty path is the prefix of a mounted application, without its slash.
            Route(["GET", "HEAD"], ["/", ""], Page().handle, access="public"),
        ]

    def _guarded(self, route: Route) -> Handler:
        """The route's handler behind the checks that all routes share, with its errors turned into responses."""
        settings, methods = self._settings, route.methods
        keys = {"public": None, "user": settings.api_key, "admin": settings.admin_api_key or settings.api_key}
        key = keys[route.access]

        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method == "OPTIONS":
                return web.Response(status=204, headers={"Allow": ", ".join(methods)})
            self._live_handlers += 1
            try:
                check_key(request, key)
                if request.method not in methods:
                    raise WrongMethod(f"This route takes {' or '.join(methods)}, not {request.method}.")
                self._service.check_started()
                response = await route.handler(request)
            except ConnectionError:
                return web.Response(status=_CLIENT_LEFT)
            except Exception as error:
                return error_response(error, route.errors)
            finally:
                self._live_handlers -= 1
            if (response.content_length or 0) > _SMALL_REPLY_BYTES and request.transport:
                self._connections.watch_until_sent(request.transport)
            return response

        return handle

    async def _generate(self, route: GenerationRoute, request: web.Request) -> web.StreamResponse:
        service, arrival_time = self._service, time.monotonic()
        service.check_serving()
        api_request = await self._parse_request(route, request)
        stream_interval = math.inf
        if api_request.stream:
            stream_interval = api_request.stream_interval or self._settings.stream_interval
        async with service.generate(api_request.inputs, stream_interval, arrival_time) as collector:
            with self._connections.watching(request.transport, collector):
                if api_request.stream:
                    return await send_events(request, api_request, collector, service.workers)
                deltas = await collector.take_all()
        return json_response(await service.workers.serialize(api_request.serialize_response, deltas))

    async def _parse_request(self, route: GenerationRoute, request: web.Request) -> ApiRequest:
        body, served = await read_body(request, self._settings), self._service.served
        compiles_regex = b"stop_regex" in body
        if route.is_slow_to_parse or compiles_regex or len(body) > _INLINE_BYTES:
            return await self._service.workers.run_text(lambda: route.parse(parse_body(body), served))
        return route.parse(parse_body(body), served)

    async def _answer_in_worker(
        self, answer: Callable[[Fields, ServedModel], object], request: web.Request
    ) -> web.Response:
        body, service = await read_body(request, self._settings), self._service
        run = service.workers.run_bulk if len(body) > _INLINE_BYTES else service.workers.run_text
        return json_response(await run(lambda: answer(parse_body(body), service.served)))

    async def _create_response(self, request: web.Request) -> web.StreamResponse:
        owner, limit = caller_of(request, self._settings.api_key), self._service.info.max_request_tokens
        parse = partial(ResponseRequest, store=self._responses, owner=owner, max_request_tokens=limit)
        return await self._generate(GenerationRoute(["POST"], _RESPONSES, parse, is_slow_to_parse=True), request)

    async def _stored_response(self, request: web.Request) -> web.Response:
        owner, response_id = caller_of(request, self._settings.api_key), request.match_info["id"]
        if request.query.get("stream", "false").lower() != "false":
            raise RequestError("stream is refused, because aserve does not keep a stored response's events.")
        if request.method == "GET":
            return web.Response(body=self._responses.get(owner, response_id).response, content_type="application/json")
        self._responses.delete(owner, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _count_tokens(self, request: web.Request) -> web.Response:
        return await self._answer_in_worker(count_tokens, request)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return await self._answer_in_worker(partial(tokenize, self._service.info), request)

    async def _detokenize(self, request: web.Request) -> web.Response:
        return await self._answer_in_worker(detokenize, request)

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
        rid, abort_all = body.string("rid"), body.flag("abort_all")
        if not (rid or abort_all):
            raise RequestError("The request needs a rid, or abort_all.")
        self._service.abort("" if abort_all else rid)
        return web.Response()
