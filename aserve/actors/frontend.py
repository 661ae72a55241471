"""The frontend: the routes and their handlers. A generating handler reads its request's `OutputCollector`."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.actors.admin_routes import AdminRoutes
from aserve.actors.service import Service
from aserve.api.budgets import Lease, deadline_of, within
from aserve.api.dialects.anthropic import count_tokens, read_prompt
from aserve.api.dialects.responses.store import ResponseStore
from aserve.api.errors import ErrorFormat, WrongMethod, anthropic_error, status_of
from aserve.api.parsing.fields import Fields, invalid, parse_body
from aserve.api.served_model import ChatPrompt, ServedModel
from aserve.api.types import ApiRequest, Delta, RequestContext
from aserve.errors import RequestError
from aserve.http import info
from aserve.http.access import allow_origins, caller_of, check_access
from aserve.http.body import read_body
from aserve.http.connections import ConnectionMonitor
from aserve.http.page import Page
from aserve.http.replies import error_response, for_client, json_response, not_found_middleware
from aserve.http.request_id import REQUEST_ID, request_id_of
from aserve.http.routes import (
    GENERATION_ROUTES,
    POOLING_ROUTES,
    RESPONSES_PATH,
    GenerationRoute,
    Route,
    pooling_route,
    responses_route,
)
from aserve.http.sse import send_events
from aserve.http.tokens import detokenize, read_chat_to_tokenize, tokenize

T = TypeVar("T")

_INLINE_BYTES = 2**16  # A larger body is parsed in a worker thread.
_STOP_REGEX = re.compile(b"stop.?regex")  # And so is one with patterns to compile.
_SMALL_REPLY_BYTES = 2**14  # A socket's buffer takes this much at once, so such a reply cannot stall.
_CLIENT_LEFT = 499  # nginx's status for this; only a host's access log sees it.
_DRAIN_POLL_SECONDS = 0.05
_NO_ROUTE = "none"  # A client's own path would let it add labels to the metrics without end.
_TRACE_HEADERS = ("traceparent", "tracestate")


class Frontend:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._connections = ConnectionMonitor(service.settings.slow_client_timeout)
        self._responses = ResponseStore(service.settings.response_store_size)
        self._page = Page()
        self._live_handlers = 0

    def application(self) -> web.Application:
        app = web.Application()
        routes = self._routes()
        for route in routes:
            handler = self._guarded(route)
            for path in route.paths:
                app.router.add_route("*", path, handler)  # Any method, so that a wrong one gets the route's own 405.
        allow_origins(app, self._settings)
        app.middlewares.append(not_found_middleware(routes, self._refuse_unrouted))
        return app

    async def drain(self) -> None:
        """Refuse new requests, and give the live ones until the deadline to finish and to reach their clients."""
        deadline = time.monotonic() + self._settings.shutdown_timeout
        await self._service.drain()
        while (self._live_handlers or not self._connections.is_idle) and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def record_unread(self, status: int, message: str) -> None:
        """Count a refusal of something that never became a request."""
        self._service.record_refusal("", _NO_ROUTE, status, message)

    def _routes(self) -> list[Route]:
        generating = [
            Route(route.methods, [route.path], partial(self._generate, route), errors=route.errors)
            for route in GENERATION_ROUTES
        ]
        return [
            *generating,
            *(Route(["POST"], [path], partial(self._pool, path)) for path in POOLING_ROUTES),
            Route(["POST"], [RESPONSES_PATH], self._create_response),
            Route(["GET", "DELETE"], [RESPONSES_PATH + "/{id}"], self._stored_response),
            Route(["POST"], ["/v1/messages/count_tokens"], self._count_tokens, errors=anthropic_error),
            Route(["POST"], ["/tokenize", "/v1/tokenize"], self._tokenize),
            Route(["POST"], ["/detokenize", "/v1/detokenize"], self._detokenize),
            Route(["GET"], ["/v1/models", "/v1/models/{name:.+}"], self._models),
            Route(["GET"], ["/model_info", "/get_model_info"], self._model_info),
            Route(["GET"], ["/server_info", "/get_server_info"], self._server_info),
            Route(["GET"], ["/v1/loads"], self._loads),
            Route(["GET", "POST"], ["/flush_cache"], self._flush_cache, access="admin"),
            Route(["POST"], ["/abort_request"], self._abort, access="admin"),
            *AdminRoutes(self._service).routes(),
            Route(["GET", "HEAD"], ["/health", "/health_generate", "/ready"], self._health, access="public"),
            Route(["GET"], ["/metrics"], self._metrics, access="public"),
            # The empty path is the prefix of a mounted application, without its slash.
            Route(["GET", "HEAD"], ["/", ""], lambda request, _: self._page.handle(request), access="public"),
        ]

    def _guarded(self, route: Route) -> Handler:
        """The route's handler behind the checks that all routes share, with its errors turned into responses."""
        settings, methods = self._settings, route.methods

        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method == "OPTIONS":
                return web.Response(status=204, headers={"Allow": ", ".join(methods)})
            context = self._open_context(request)
            self._live_handlers += 1
            try:
                check_access(request, route.access, settings)
                if request.method not in methods:
                    raise WrongMethod(f"This route takes {' or '.join(methods)}, not {request.method}.")
                self._service.check_started()
                async with self._connections.watching(request.transport):
                    response = await route.handler(request, context)
            except ConnectionError:
                return web.Response(status=_CLIENT_LEFT)
            except Exception as error:
                response = error_response(self._report(context.id, route.paths[0], error), route.errors)
            finally:
                self._live_handlers -= 1
            if not response.prepared:
                response.headers[REQUEST_ID] = context.id
                if int(response.headers.get("Content-Length") or response.content_length or 0) > _SMALL_REPLY_BYTES:
                    self._connections.watch_until_sent(request.transport)
            return response

        return handle

    def _open_context(self, request: web.Request) -> RequestContext:
        lease, task = Lease(self._service.memory), asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: lease.close())  # aiohttp's task for a request also sends its reply.
        client = caller_of(request, self._settings.api_key), request.remote
        names = _TRACE_HEADERS if self._settings.is_tracing else ()
        trace_headers = {name: request.headers[name] for name in names if name in request.headers}
        return RequestContext(lease, request_id_of(request), client, trace_headers)

    def _report(self, request_id: str, route: str, error: Exception) -> Exception:
        """Count and log a refusal or failure, and return the error that the client is to see."""
        error = for_client(error)
        self._service.record_refusal(request_id, route, status_of(error), str(error))
        return error

    def _refuse_unrouted(self, request: web.Request, error: Exception, errors: ErrorFormat) -> web.Response:
        request_id = request_id_of(request)
        response = error_response(self._report(request_id, _NO_ROUTE, error), errors)
        response.headers[REQUEST_ID] = request_id
        return response

    async def _generate(
        self, route: GenerationRoute, request: web.Request, context: RequestContext
    ) -> web.StreamResponse:
        service = self._service
        service.check_serving()
        api_request = await self._parse_request(route, request, context)
        stream_interval = math.inf
        if api_request.stream:
            stream_interval = api_request.stream_interval or self._settings.stream_interval
        async with service.generate(api_request.inputs, stream_interval, context) as collector:
            if api_request.stream:
                report = partial(self._report, context.id, route.path)
                return await send_events(request, context.id, api_request, collector, service.workers, report)
            deltas = await collector.take_all()
        return await service.workers.serialize(partial(_whole_reply, api_request), deltas)

    async def _parse_request(self, route: GenerationRoute, request: web.Request, context: RequestContext) -> ApiRequest:
        body = await read_body(request, self._settings, context.lease)
        if route.is_slow_to_parse or len(body) > _INLINE_BYTES or _STOP_REGEX.search(body.lower()):
            return await self._parse_in_worker(route.parse, body, context)
        return route.parse(parse_body(body), self._service.served)

    async def _parse_in_worker(
        self, parse: Callable[[Fields, ServedModel], T], body: bytes, context: RequestContext
    ) -> T:
        """Under the server's deadline, since the request's own is not known yet."""
        service = self._service
        async with within(deadline_of(self._settings, None, context.arrival_time)):
            return await service.workers.run_text(lambda: parse(parse_body(body), service.served), len(body))

    async def _answer_in_worker(
        self, answer: Callable[[Fields, ServedModel], object], request: web.Request, context: RequestContext
    ) -> web.Response:
        body = await read_body(request, self._settings, context.lease)
        return await self._parse_in_worker(lambda fields, served: json_response(answer(fields, served)), body, context)

    async def _answer_about_chat(
        self,
        read: Callable[[Fields, ServedModel], ChatPrompt | None],
        answer: Callable[[Fields, Any, ServedModel], object],
        request: web.Request,
        context: RequestContext,
    ) -> web.Response:
        """`answer` gets the text of the chat that `read` finds, with its images' tokens in it, or None."""
        service = self._service
        body = await read_body(request, self._settings, context.lease)
        fields, chat = await self._parse_in_worker(lambda fields, served: (fields, read(fields, served)), body, context)
        async with within(deadline_of(self._settings, None, context.arrival_time)):
            text = await service.input_processor.expand_images(chat, context) if chat else None
            return await service.workers.run_text(
                lambda: json_response(answer(fields, text, service.served)), len(body)
            )

    async def _pool(self, path: str, request: web.Request, context: RequestContext) -> web.StreamResponse:
        return await self._generate(pooling_route(path, self._service.info.max_request_tokens), request, context)

    async def _create_response(self, request: web.Request, context: RequestContext) -> web.StreamResponse:
        owner, limit = caller_of(request, self._settings.api_key), self._service.info.max_request_tokens
        return await self._generate(responses_route(self._responses, owner, limit), request, context)

    async def _stored_response(self, request: web.Request, context: RequestContext) -> web.Response:
        owner, response_id = caller_of(request, self._settings.api_key), request.match_info["id"]
        if request.query.get("stream", "false").lower() != "false":
            raise RequestError("stream is refused, because aserve does not keep a stored response's events.")
        if request.method == "GET":
            return web.Response(body=self._responses.get(owner, response_id).response, content_type="application/json")
        self._responses.delete(owner, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _count_tokens(self, request: web.Request, context: RequestContext) -> web.Response:
        return await self._answer_about_chat(
            read_prompt, lambda _, text, served: count_tokens(text, served), request, context
        )

    async def _tokenize(self, request: web.Request, context: RequestContext) -> web.Response:
        return await self._answer_about_chat(
            read_chat_to_tokenize, partial(tokenize, self._service.info), request, context
        )

    async def _detokenize(self, request: web.Request, context: RequestContext) -> web.Response:
        return await self._answer_in_worker(detokenize, request, context)

    async def _models(self, request: web.Request, context: RequestContext) -> web.Response:
        return json_response(info.models(self._service.served, self._service.info, request.match_info.get("name")))

    async def _model_info(self, request: web.Request, context: RequestContext) -> web.Response:
        return json_response(info.model_info(self._service.served))

    async def _server_info(self, request: web.Request, context: RequestContext) -> web.Response:
        service = self._service
        return json_response(info.server_info(service.served, service.info, service.metrics, service.is_serving))

    async def _loads(self, request: web.Request, context: RequestContext) -> web.Response:
        return json_response(info.loads(self._service.metrics))

    async def _metrics(self, request: web.Request, context: RequestContext) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._service.metrics.exposition(), headers={"Content-Type": content_type})

    async def _health(self, request: web.Request, context: RequestContext) -> web.Response:
        self._service.check_healthy()
        return web.Response()

    async def _flush_cache(self, request: web.Request, context: RequestContext) -> web.Response:
        given = request.query.get("timeout", "0")
        try:
            timeout = float(given)
        except ValueError:
            timeout = math.nan
        if not 0 <= timeout < math.inf:
            raise invalid("timeout", "a number of seconds", given)
        if await self._service.flush_cache(timeout):
            return web.Response(text="Cache flushed.\n")
        cause = "The cache was not flushed, because requests are running."
        self._service.record_refusal(context.id, "/flush_cache", 400, cause)
        return web.Response(status=400, text=f"{cause}\n")

    async def _abort(self, request: web.Request, context: RequestContext) -> web.Response:
        body = parse_body(await read_body(request, self._settings, context.lease))
        rid, abort_all = body.string("rid"), body.flag("abort_all")
        if not (rid or abort_all):
            raise RequestError("The request needs a rid, or abort_all.")
        self._service.abort("" if abort_all else rid)
        return web.Response()


def _whole_reply(api_request: ApiRequest, deltas: list[Delta]) -> web.Response:
    return json_response(api_request.serialize_response(deltas))
