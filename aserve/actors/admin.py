"""The calls that change a running engine: adapters, weights, pauses and memory. A refusal is a `RequestError`."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence

from aserve.actors.scheduler import RunControl, Scheduler
from aserve.api.adapters import Adapter, find_adapter
from aserve.api.errors import Unavailable
from aserve.api.served_model import ServedModel
from aserve.errors import RequestError, StartError
from aserve.messages import (
    MEMORY_TAGS,
    PAUSE_MODES,
    STILL_JOINING,
    Continue,
    ControlOp,
    JoinGroup,
    LeaveGroup,
    LoadAdapter,
    Pause,
    ReleaseMemory,
    ResumeMemory,
    UnloadAdapter,
    UpdateFromTensors,
    UpdateWeights,
    WeightUpdate,
)

logger = logging.getLogger(__name__)

_JOIN_POLL_SECONDS = 0.05


class Admin:
    def __init__(self, scheduler: Scheduler, served: ServedModel) -> None:
        self._scheduler, self._served, self._settings = scheduler, served, served.settings
        self._ids = itertools.count()
        self._loading = asyncio.Lock()
        self._is_paused = False
        self._released: set[str] = set()

    @property
    def is_holding_requests(self) -> bool:
        return self._is_paused or bool(self._released)

    async def load_adapter(self, name: str, path: str, pinned: bool = False, replace: bool = False) -> None:
        """Requests that run with a replaced adapter finish with it."""
        from aserve.checkpoint.adapter import find_adapter_folder

        if not self._settings.has_lora:
            raise RequestError("The server runs without --enable-lora.")
        try:  # Here, so that no step waits for the hub.
            await asyncio.to_thread(find_adapter_folder, path)
        except StartError as error:
            raise RequestError(str(error)) from error
        async with self._loading:
            self._check_room(name, pinned, replace)
            adapter = Adapter(next(self._ids), path, pinned)

            def register() -> None:
                if old := self._served.adapters.get(name):
                    self._post(UnloadAdapter(old.id))
                self._served.adapters[name] = adapter
                logger.info("Loaded the adapter %r from %r.", name, path)

            await self._run(LoadAdapter(adapter.id, path, pinned), register)

    def unload_adapter(self, name: str) -> None:
        """Its name is gone at once, and its memory once its requests have ended."""
        self._post(UnloadAdapter(find_adapter(name, self._served.adapters, self._served.name).id))
        del self._served.adapters[name]

    def _check_room(self, name: str, pinned: bool, replace: bool) -> None:
        settings, adapters = self._settings, self._served.adapters
        others = [adapter for other, adapter in adapters.items() if other != name]
        if name in settings.model_names:
            raise RequestError(f"{name!r} is the model's own name.")
        if name.startswith(tuple(f"{base}:" for base in settings.model_names)):
            raise RequestError(f"A request would read {name!r} as MODEL:ADAPTER; leave the model's name out.")
        if name in adapters and not replace:
            raise RequestError(f"An adapter named {name!r} is loaded; unload it first, or set load_inplace.")
        if settings.max_host_loras and len(others) >= settings.max_host_loras:
            raise RequestError(f"{len(others)} adapters are loaded, which is all that --max-host-loras allows.")
        if pinned and sum(adapter.pinned for adapter in others) + 1 >= settings.max_loras:
            raise RequestError(f"One of the {settings.max_loras} slots (--max-loras) must stay for unpinned adapters.")

    async def update_weights(self, update: ControlOp, weight_version: str | int | None) -> None:
        assert isinstance(update, WeightUpdate)
        weights = self._served.weights

        def relabel() -> None:
            weights.version = weights.version if weight_version is None else str(weight_version)
            weights.path = update.model if isinstance(update, UpdateWeights) else weights.path

        try:
            await self._run(update, relabel)
        finally:
            if isinstance(update, UpdateFromTensors):  # A caller that has left may change them, so this withdraws them.
                update.tensors.clear()

    async def join_group(self, name: str, address: str, port: int, rank_offset: int, size: int, backend: str) -> None:
        join = JoinGroup(next(self._ids), name, address, port, rank_offset, size, backend, self._settings.dist_timeout)
        while (error := await self._post(join)) == STILL_JOINING:
            await asyncio.sleep(_JOIN_POLL_SECONDS)
        self._raise_for(error)

    async def leave_group(self, name: str) -> None:
        await self._run(LeaveGroup(name))

    async def pause(self, mode: str) -> None:
        if mode not in PAUSE_MODES:
            raise RequestError(f"mode must be one of {', '.join(PAUSE_MODES)}.")
        await self._run(Pause(mode), lambda: setattr(self, "_is_paused", True))

    async def continue_generation(self) -> None:
        await self._run(Continue(), lambda: setattr(self, "_is_paused", False))

    async def release_memory(self, tags: Sequence[str] | None) -> None:
        op = ReleaseMemory(_checked_tags(tags))
        await asyncio.sleep(0)  # Lets the scheduler see the `Release` of a stream that the caller has just closed.
        await self._run(op, lambda: self._released.update(op.tags))

    async def resume_memory(self, tags: Sequence[str] | None) -> None:
        op = ResumeMemory(_checked_tags(tags))
        await self._run(op, lambda: self._released.difference_update(op.tags))

    async def _run(self, op: ControlOp, on_success: Callable[[], object] = lambda: None) -> None:
        """The engine goes through with it even if the caller leaves, and so `on_success` must too."""
        error = self._post(op)
        error.add_done_callback(lambda done: done.result() or on_success())
        self._raise_for(await asyncio.shield(error))

    def _post(self, op: ControlOp) -> asyncio.Future[str | None]:
        error: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._scheduler.post(RunControl(op, error))
        return error

    def _raise_for(self, error: str | None) -> None:
        if error:
            raise Unavailable(error) if self._scheduler.ended.is_set() else RequestError(error)


def _checked_tags(tags: Sequence[str] | None) -> tuple[str, ...]:
    tags = [tags] if isinstance(tags, str) else tags
    if not all(tag in MEMORY_TAGS for tag in tags or ()):
        raise RequestError(f"tags must be among {', '.join(MEMORY_TAGS)}.")
    return tuple(tags or MEMORY_TAGS)
