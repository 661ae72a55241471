"""torch.compile for steps of decodes: one Inductor graph for each kind of layer, whatever the batch size.

Graphs are compiled ahead and belong to their engine rather than to dynamo's process-wide tables. Their guards only
tell which layers are of one kind. While serving nothing checks them, so nothing can compile again.
"""

import copy
import functools
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensorMode

from aserve.attention.base import AttentionLayer, Batch, KVCache, StateCache
from aserve.errors import StartError, first_line
from aserve.models.decoder import Decoder, Layer

logger = logging.getLogger(__name__)

_EXAMPLE_TOKENS = 2  # Dynamo would take a size of 1 for a constant.
_MAX_TOKENS = 8192  # More than any step's decodes. It is the same for all engines, since the cache's key omits it.
_EXAMPLE_PAGES = 3
_OPTIONS = {
    "compile_threads": 1,  # More would start worker processes that outlive the engine.
    "pattern_matcher": False,  # In torch 2.11 it drops the `alpha` of an addition that it fuses into a product.
}

# The attention of each layer that has yet to run in this step. With no index in the graph, layers can share one.
_next_attention: ContextVar[Iterator[Callable[[Tensor], Tensor]]] = ContextVar("next_attention")


def _attend(queries: Tensor, cache: Tensor, v_head_dim: int) -> Tensor:
    """`cache` is an argument so that the compiler keeps its write ahead of this call."""
    return next(_next_attention.get())(queries)


def _attend_shape(queries: Tensor, cache: Tensor, v_head_dim: int) -> Tensor:
    return queries.new_empty((*queries.shape[:2], v_head_dim))


torch.library.define("aserve::attend", "(Tensor queries, Tensor cache, int v_head_dim) -> Tensor")
torch.library.impl("aserve::attend", "default", _attend)
torch.library.register_fake("aserve::attend", _attend_shape)


def _opaque_attend(layer: AttentionLayer, queries: Tensor) -> Tensor:
    return torch.ops.aserve.attend(queries, layer.cache.storage, layer.spec.v_head_dim)


def _run_layer(layer: Layer, hidden: Tensor, batch: Batch, per_layer_input: Tensor | None = None) -> Tensor:
    torch._check(batch.rows.shape[0] == hidden.shape[0])
    torch._check(batch.positions.shape[0] == hidden.shape[0])
    if per_layer_input is None:
        return layer(hidden, batch)
    torch._check(per_layer_input.shape[0] == hidden.shape[0])
    return layer(hidden, batch, per_layer_input)


class CompiledDecoder:
    """Stands in for a model whose cache is allocated, in steps of decodes alone."""

    def __init__(self, model: Decoder, batch: Batch, check_cancelled: Callable[[], None]) -> None:
        """`batch` is any such step."""
        began = time.monotonic()
        example = self._example(model, batch)
        graphs: list[Any] = []
        self._model = copy.copy(model)
        self._model.layers = []
        # Engines take turns, because the compiler's state is the process's.
        with torch._dynamo.convert_frame.compile_lock, _example_pool(model):
            if not torch.cuda.is_available():
                _keep_fake_cuda_alive()
            for layer in model.layers:
                check_cancelled()
                graph = next((graph for graph in graphs if graph.guard_check(layer, *example)), None)
                if graph is None:
                    graphs.append(graph := _compile(layer, *example))
                self._model.layers.append(functools.partial(graph, layer))
        for graph in graphs:
            graph.disable_guard_check()
        gc.collect()  # Tracing leaves cycles that refer to the weights.
        seconds = time.monotonic() - began
        logger.info("Compiled %d graph(s) for %d layers in %.1f s.", len(graphs), len(model.layers), seconds)

    def __call__(self, batch: Batch) -> Tensor:
        token = _next_attention.set(functools.partial(batch.attend, layer) for layer in self._model.attention_layers)
        try:
            return self._model(replace(batch, attend=_opaque_attend))
        finally:
            _next_attention.reset(token)

    def _example(self, model: Decoder, batch: Batch) -> tuple[Any, ...]:
        tokens, rows, positions = (batch.rows.new_zeros(_EXAMPLE_TOKENS) for _ in range(3))
        hidden = model.embed_tokens(tokens)
        # With a stated range, dynamo refuses a layer that would take another path for some size within it.
        torch._dynamo.mark_dynamic(hidden, 0, min=2, max=_MAX_TOKENS)
        inputs = model.layer_inputs(tokens, hidden)[0]
        for tensor in (rows, positions, *inputs):
            torch._dynamo.mark_dynamic(tensor, 0)
        return hidden, replace(batch, tokens=tokens, rows=rows, positions=positions, attend=_opaque_attend), *inputs


@contextmanager
def _example_pool(model: Decoder) -> Iterator[None]:
    """The real pool's size follows the free memory, and must not decide whether the cache on disk is hit."""
    caches: list[KVCache | StateCache] = [*(layer.cache for layer in model.attention_layers), *model.state_caches]
    pool = {cache: cache.storage for cache in caches}
    try:
        for cache, storage in pool.items():
            cache.storage = storage.new_empty_strided((_EXAMPLE_PAGES, *storage.shape[1:]), storage.stride())
            torch._dynamo.mark_dynamic(cache.storage, 0)
        yield
    finally:
        for cache, storage in pool.items():
            cache.storage = storage


def _compile(layer: Layer, *example: Any) -> Any:
    try:
        with torch._dynamo.config.patch(enable_aot_compile=True):
            function: Any = torch.compile(_run_layer, fullgraph=True, dynamic=False, backend=_inductor)
            return function.aot_compile(((layer, *example), {}))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A damaged file fails in whatever way its reader does.
        raise StartError(
            f"torch.compile failed ({first_line(error)}); delete its cache in {cache_dir()}, or drop "
            "--enable-torch-compile."
        ) from error


def _inductor(graph: Any, inputs: list[Tensor]) -> Any:
    graph._backend_id = None  # It is random, and newer releases put it into the key of the cache on disk.
    return BundledAOTAutogradSerializableCallable(compile_fx(graph, inputs, config_patches=dict(_OPTIONS)))


@functools.cache
def _keep_fake_cuda_alive() -> None:
    """Without a GPU, the first thread that traces lends the process a stand-in for CUDA, which dies with that thread.

    Any later tracing then crashes. So the first is a thread that sleeps for ever, not an engine's.
    """
    lent = threading.Event()

    def lend() -> None:
        try:
            with FakeTensorMode():
                pass
        finally:
            lent.set()
        threading.Event().wait()

    threading.Thread(target=lend, name="torch-fake-cuda", daemon=True).start()
    lent.wait()
