"""The thread that owns the device, from loading to the last step."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from queue import SimpleQueue
from typing import TYPE_CHECKING

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.agreement import alone
from aserve.engine.loop import Executor, StepLoop
from aserve.engine.plan import Plan
from aserve.engine.startup.device import on_device
from aserve.engine.startup.memory import MemoryBudget
from aserve.engine.startup.resolve import resolve_plan
from aserve.engine.startup.start import make_draft_policy, start_encoder, start_runner
from aserve.errors import StartError
from aserve.messages import Command, EngineFailed, EngineInfo, Event
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.cache.stateless import NoCache
from aserve.scheduling.images import ImageScheduler
from aserve.scheduling.step_scheduler import StepScheduler
from aserve.settings.engine import FITTING_CONTEXT, EngineSettings

if TYPE_CHECKING:
    from aserve.engine.distributed.leader import Leader

logger = logging.getLogger(__name__)

_MIXED_TOKENS = 2048  # Enough to keep a GPU's arithmetic busy; more would only lengthen the streams' pauses.

_LAST_STEP_SECONDS = 2.0  # Then the other ranks are stopped, since this one may be waiting for them.
_UNWINDING_SECONDS = 20.0  # A rank that is frozen on another node never lets go of this one.


class _Closed(BaseException):
    """Unwinds a start that nobody waits for any more."""


class EngineThread:
    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint, emit: Callable[[Event], None]) -> None:
        """`emit` is called on the engine's thread."""
        self._settings = settings
        self._checkpoint = checkpoint
        self._emit = emit
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._closing = False
        self._busy_since: float | None = None
        self._scheduler: StepScheduler | None = None
        self._leader: Leader | None = None
        if settings.has_followers:
            from aserve.engine.distributed import leader

            self._leader = leader.Leader(settings, self.stalled_seconds, self._fail_from_outside)
        # A daemon, so that a frozen GPU cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="aserve-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stalled_seconds(self) -> float:
        """How long the current step has taken; zero when idle."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def batch(self) -> tuple[int, int]:
        """The running requests and the cache slots that they hold, as of the current step."""
        scheduler = self._scheduler
        return (len(scheduler.running), scheduler.cache.used_tokens) if scheduler else (0, 0)

    def close(self, timeout: float | None = None) -> None:
        """Blocks until the thread has ended and its memory is free, or for `timeout` seconds if it is frozen."""
        self._closing = True
        self._commands.put(None)
        if self._leader and self._thread.is_alive():
            self._thread.join(_LAST_STEP_SECONDS)
            self._leader.stop()
            timeout = timeout or _UNWINDING_SECONDS
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _fail_from_outside(self, error: Exception) -> None:
        self._emit(EngineFailed(error))
        self._commands.put(None)

    def _run(self) -> None:
        try:
            with torch.no_grad(), self._leader or nullcontext():
                plan = resolve_plan(self._settings, self._checkpoint)
                with on_device(plan.limits.device):
                    self._serve(plan)
        except _Closed:
            pass
        except BaseException as error:  # A Rust library's panic is no Exception.
            if not isinstance(error, StartError):
                logger.exception("The engine failed.")
            self._emit(EngineFailed(error if isinstance(error, Exception) else RuntimeError(repr(error))))

    def _serve(self, plan: Plan) -> None:
        settings, leader = self._settings, self._leader
        if leader:
            plan = leader.join(plan, self._checkpoint)
        limits = plan.limits
        executor, budget = self._start_executor(plan)
        if plan.is_encoder:
            cache: CacheManager = NoCache()
            pool_tokens = plan.prefill_budget
        else:
            reuse_prefixes = not settings.disable_radix_cache and (not plan.pooling or plan.pooling.reuses_prefixes)
            cache = CacheManager(plan.cache_config, budget.pages, budget.capacity, reuse_prefixes)
            pool_tokens = budget.capacity * limits.page_size
            pool_tokens = min(pool_tokens, settings.max_total_tokens or pool_tokens)
        scheduler = self._scheduler = StepScheduler(
            cache,
            max_requests=limits.max_requests,
            prefill_budget=plan.prefill_budget,
            mixed_tokens=_MIXED_TOKENS if settings.chunked_prefill_size is None else None,
            split_prompts=settings.chunked_prefill_size != -1 and not plan.is_encoder,
            max_chunks=plan.max_chunks,
            draft_policy=make_draft_policy(settings, plan),
            images=_image_scheduler(plan),
            lora_slots=plan.lora.slots if plan.lora else 0,
            seed=plan.seed,
        )
        context = limits.context_length
        if settings.context_length == FITTING_CONTEXT:
            context = min(context, pool_tokens)
        self._emit(EngineInfo(context, pool_tokens, limits.max_requests, plan.describe(), budget.describe()))
        loop = StepLoop(scheduler, executor, self._emit, overlap=not settings.disable_overlap_schedule)
        loop.run(self._commands, self._set_busy_since)

    def _start_executor(self, plan: Plan) -> tuple[Executor, MemoryBudget]:
        settings, leader = self._settings, self._leader
        if plan.is_encoder:
            return start_encoder(settings, self._checkpoint, plan, self._check_cancelled)
        exchange = leader.peers.exchange if leader else alone
        on_loaded = leader.loaded_barrier if leader else lambda: None
        runner, budget = start_runner(settings, self._checkpoint, plan, self._check_cancelled, exchange, on_loaded)
        return leader.lead(runner) if leader else runner, budget

    def _set_busy_since(self, busy_since: float | None) -> None:
        self._busy_since = busy_since

    def _check_cancelled(self) -> None:
        if self._closing:
            raise _Closed
        if self._leader:
            self._leader.note_progress()


def _image_scheduler(plan: Plan) -> ImageScheduler | None:
    if not (vision := plan.vision):
        return None
    return ImageScheduler(
        plan.feature_cache_tokens, is_bidirectional=bool(vision.bidirectional_tokens), has_mrope=bool(vision.mrope_axes)
    )
