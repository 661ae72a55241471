"""Answers the lines of a batch file as the server's routes would."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing

from aserve.actors.service import Service
from aserve.api.budgets import Lease
from aserve.api.dialects.responses.store import ResponseStore
from aserve.api.errors import openai_error
from aserve.api.parsing.fields import Fields
from aserve.api.types import RequestContext
from aserve.errors import RequestError
from aserve.http.replies import for_client
from aserve.http.routes import GENERATION_ROUTES, POOLING_ROUTES, GenerationRoute, pooling_route, responses_route
from aserve.offline.batch_input import BatchLine
from aserve.offline.batch_output import BatchOutput
from aserve.offline.dispatch import for_each, retry_while_busy


async def answer_lines(
    service: Service, lines: Iterable[BatchLine], output: BatchOutput, on_answer: Callable[[], object]
) -> None:
    """A line that fails gets its error as its result. If the engine itself fails, this raises `EngineError`."""
    # Nothing can refer to a response before the whole batch is written, so none is stored.
    responses = responses_route(ResponseStore(0), b"", service.info.max_request_tokens)
    pooling = (pooling_route(path, service.info.max_request_tokens) for path in POOLING_ROUTES)
    routes = {route.path: route for route in (*GENERATION_ROUTES, responses, *pooling)}

    async def answer(line: BatchLine) -> None:
        request = line.request
        body: object
        error: Exception | None = None
        if isinstance(request, RequestError):
            error, body = request, openai_error(request)
        else:
            route = routes[request.path]
            try:
                body = await _reply(service, route, request.body, line.id)
            except Exception as cause:
                service.check_serving()  # A line that a dead engine took with it is left for the next run.
                error = for_client(cause)
                body = route.errors(error)
        on_answer()
        await output.put(line, body, error)

    await for_each(service, lines, answer)


async def _reply(service: Service, route: GenerationRoute, body: Fields, request_id: str) -> object:
    api_request = await service.workers.run_text(lambda: route.parse(body, service.served))

    async def generate() -> object:
        with closing(Lease(service.memory)) as lease:
            async with service.generate(api_request.inputs, math.inf, RequestContext(lease, request_id)) as collector:
                deltas = await collector.take_all()
            return await service.workers.serialize(api_request.serialize_response, deltas)

    return await retry_while_busy(service, generate)
