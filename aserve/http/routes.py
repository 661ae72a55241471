"""What a route states about itself, and the tables of the routes that run the model."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from aiohttp import web

from aserve.api.dialects.anthropic import MessagesRequest
from aserve.api.dialects.chat import ChatCompletionRequest
from aserve.api.dialects.completions import CompletionRequest
from aserve.api.dialects.pooling.embeddings import ClassifyRequest, EmbeddingRequest, EncodeRequest
from aserve.api.dialects.pooling.rerank import CohereRerankRequest, RerankRequest
from aserve.api.dialects.pooling.score import score_request
from aserve.api.dialects.responses.request import ResponseRequest
from aserve.api.dialects.responses.store import ResponseStore
from aserve.api.dialects.sglang import GenerateRequest
from aserve.api.errors import ErrorFormat, anthropic_error, openai_error
from aserve.api.parsing.fields import Fields
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, RequestContext


@dataclass(frozen=True, slots=True)
class Route:
    methods: Sequence[str]
    paths: Sequence[str]
    handler: Callable[[web.Request, RequestContext], Awaitable[web.StreamResponse]]
    # No key, --api-key, or --admin-api-key. Where that is unset, "admin" takes --api-key and "owner" is closed.
    access: Literal["public", "user", "admin", "owner"] = "user"
    errors: ErrorFormat = openai_error


@dataclass(frozen=True, slots=True)
class GenerationRoute:
    """These routes share one handler in the frontend, which parses, generates, and streams or replies."""

    methods: Sequence[str]
    path: str
    parse: Callable[[Fields, ServedModel], ApiRequest]
    is_slow_to_parse: bool = False  # It renders a chat template, for example, and so runs off the event loop.
    errors: ErrorFormat = openai_error


RESPONSES_PATH = "/v1/responses"
GENERATION_ROUTES = (
    GenerationRoute(["POST", "PUT"], "/generate", GenerateRequest),
    GenerationRoute(["POST"], "/v1/completions", CompletionRequest),
    GenerationRoute(["POST"], "/v1/chat/completions", ChatCompletionRequest, is_slow_to_parse=True),
    GenerationRoute(["POST"], "/v1/messages", MessagesRequest, is_slow_to_parse=True, errors=anthropic_error),
)
POOLING_ROUTES: dict[str, Callable[[Fields, ServedModel, int], ApiRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    "/encode": EncodeRequest,
    "/v1/rerank": RerankRequest,
    **dict.fromkeys(("/rerank", "/v2/rerank"), CohereRerankRequest),
    **dict.fromkeys(("/v1/classify", "/classify"), ClassifyRequest),
    **dict.fromkeys(("/v1/score", "/score"), score_request),
}


def pooling_route(path: str, max_request_tokens: int) -> GenerationRoute:
    """These requests tokenize and truncate as they are parsed, and so depend on the started engine."""
    parse = POOLING_ROUTES[path]
    return GenerationRoute(["POST"], path, lambda body, served: parse(body, served, max_request_tokens), True)


def responses_route(store: ResponseStore, owner: bytes, max_request_tokens: int) -> GenerationRoute:
    """Not in the table, because it depends on the caller and on the started engine."""
    parse = partial(ResponseRequest, store=store, owner=owner, max_request_tokens=max_request_tokens)
    return GenerationRoute(["POST"], RESPONSES_PATH, parse, is_slow_to_parse=True)
