"""Generation, embedding and reranking without HTTP."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from aserve.actors.admin import Admin
from aserve.actors.service import Service
from aserve.api.dialects.pooling.base import PoolingRequest
from aserve.api.dialects.pooling.embeddings import EmbeddingRequest
from aserve.api.dialects.pooling.rerank import RankedDocument, RerankRequest
from aserve.api.dialects.python import ChatRequest, Completion, PromptRequest
from aserve.api.parsing.fields import Fields, as_list
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, GenerateInput
from aserve.errors import EngineError
from aserve.messages import UpdateWeights
from aserve.settings import make_settings

P = TypeVar("P", bound=PoolingRequest)


class Engine:
    """A model that runs on a thread of this process, for use from one event loop.

        async with Engine("Qwen/Qwen3-0.6B") as engine:
            completion = await engine.generate("Once upon a time", max_tokens=32)

    The settings are the command's flags in snake_case, and the options are the fields of the OpenAI routes.
    Calls made at the same time share batches. Cancelling a call, or closing a stream, aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        self._service = Service(make_settings({"model": model, **settings}))
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model and warm it up, or raise `StartError`."""
        self._loop = self._loop or asyncio.get_running_loop()
        await self._service.start()

    async def close(self) -> None:
        """Fail the live calls, end the thread and free the memory."""
        if self._loop and self._loop.is_closed():
            await asyncio.to_thread(self._service.end_thread)
        else:
            self._check_loop()
            await self._service.close()

    async def wait_closed(self) -> None:
        """Return once the engine is closed, or raise `EngineError` once it has died or frozen."""
        if self._service.is_serving:
            self._check_loop()
        await self._service.wait_closed()

    async def generate(self, prompt: str | Iterable[int], **options: Any) -> Completion:
        """Continue a text or a list of token ids."""
        return await self._complete(self._prompt_request(prompt, options))

    def stream(self, prompt: str | Iterable[int], **options: Any) -> AsyncGenerator[Completion, None]:
        """Like `generate`, with the output in parts as it comes."""
        return self._stream(self._prompt_request(prompt, options))

    async def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Completion:
        """Write the assistant's next message."""
        return await self._complete(self._chat_request(messages, options))

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[Completion, None]:
        """Like `chat`, with the output in parts as it comes."""
        return self._stream(self._chat_request(messages, options))

    async def embed(
        self, texts: str | Iterable[int] | Iterable[str] | Iterable[Iterable[int]], **options: Any
    ) -> NDArray[np.float32]:
        """The embedding of a text or of a list of token ids. For a list of either, an array with a row for each."""
        given = as_list(texts)
        if isinstance(given, list):  # Each prompt's ids may be an array or a tuple too.
            given = list(map(as_list, given))
        request, deltas = await self._pool(EmbeddingRequest, {**options, "input": given})
        vectors = request.vectors(deltas)
        return vectors if request.is_batch else vectors[0]

    async def rerank(self, query: str, documents: Iterable[str], **options: Any) -> list[RankedDocument]:
        """The documents with their scores for the query, best first."""
        request, deltas = await self._pool(RerankRequest, {**options, "query": query, "documents": as_list(documents)})
        return request.ranking(deltas)

    async def flush_cache(self) -> bool:
        """Empty the prefix cache unless a request is running, and say whether it was emptied."""
        self._check_loop()
        return await self._service.flush_cache(0)

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, pinned: bool = False, load_inplace: bool = False
    ) -> None:
        """Load a PEFT adapter, for calls that pass `lora_path=lora_name`. `load_inplace` replaces one of that name."""
        await self._admin().load_adapter(lora_name, os.fspath(lora_path), pinned, load_inplace)

    async def unload_lora_adapter(self, lora_name: str) -> None:
        """Calls that already use it finish with it."""
        self._admin().unload_adapter(lora_name)

    async def update_weights(
        self,
        named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Copy in any of the model's tensors, such as a trainer's `named_parameters()`, once running calls have ended.

        If one is unknown or misshapen, this raises `RequestError` and nothing changes.
        """
        from aserve.api.named_tensors import read_named_tensors  # It imports torch.

        await self._admin().update_weights(read_named_tensors(named_tensors, abort_all_requests), weight_version)

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Like `update_weights`, from a whole checkpoint."""
        update = UpdateWeights(os.fspath(model_path), abort_all_requests=abort_all_requests)
        await self._admin().update_weights(update, weight_version)

    async def pause_generation(self, mode: str = "abort") -> None:
        """New calls wait. Live ones end ("abort"), lose their KV and wait ("retract"), or just wait ("in_place")."""
        await self._admin().pause(mode)

    async def continue_generation(self) -> None:
        await self._admin().continue_generation()

    async def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Free "kv_cache", "weights" and "cuda_graph", or those in `tags`. New calls wait until all are resumed."""
        await self._admin().release_memory(tags)

    async def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory back. The weights return from a copy in host memory."""
        await self._admin().resume_memory(tags)

    def _admin(self) -> Admin:
        self._service.check_serving()
        self._check_loop()
        return self._service.admin

    def _check_loop(self) -> None:
        if self._loop and self._loop is not asyncio.get_running_loop():
            raise EngineError(
                "This engine works only on the event loop that started it, and each asyncio.run makes a new one; "
                "start and use it within one asyncio.run, or use aserve.LLM."
            )

    def _prompt_request(self, prompt: str | Iterable[int], options: Mapping[str, Any]) -> PromptRequest:
        self._service.check_serving()
        return PromptRequest(self._service.served, prompt, options)

    def _chat_request(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> ChatRequest:
        self._service.check_serving()
        return ChatRequest(self._service.served, messages, options)

    async def _input(self, api_request: PromptRequest | ChatRequest) -> GenerateInput:
        self._check_loop()
        if isinstance(api_request, ChatRequest):
            return await self._service.workers.run_text(api_request.render)
        return api_request.input

    async def _pool(
        self, parse: Callable[[Fields, ServedModel, int], P], values: dict[str, Any]
    ) -> tuple[P, list[Delta]]:
        service, fields = self._service, Fields(values)
        service.check_serving()
        self._check_loop()
        entries = (entry for value in values.values() for entry in (value if isinstance(value, list) else [value]))
        size = sum(len(entry) for entry in entries if isinstance(entry, str | list))  # So bulk work holds up no query.
        limit = service.info.max_request_tokens
        request = await service.workers.run_text(lambda: parse(fields, service.served, limit), size)
        fields.refuse_unread()
        async with service.generate(request.inputs, math.inf) as collector:
            return request, await collector.take_all()

    async def _complete(self, api_request: PromptRequest | ChatRequest) -> Completion:
        async with self._service.generate([await self._input(api_request)], math.inf) as collector:
            (delta,) = await collector.take_all()
        return api_request.completion(delta)

    async def _stream(self, api_request: PromptRequest | ChatRequest) -> AsyncGenerator[Completion, None]:
        inputs = [await self._input(api_request)]
        async with self._service.generate(inputs, self._service.settings.stream_interval) as collector:
            while not collector.is_exhausted:
                for delta in await collector.take():
                    yield api_request.completion(delta)
