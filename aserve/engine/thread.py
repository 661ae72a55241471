"""The thread that owns the device, from loading to the last step."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from aserve.engine.loop import StepLoop
from aserve.engine.plan import Plan, resolve_plan
from aserve.engine.startup import make_pacer, start_runner
from aserve.errors import StartError
from aserve.messages import Command, EngineFailed, EngineInfo, Event
from aserve.models.checkpoint import Checkpoint
from aserve.scheduling.planner import Planner
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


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

    def close(self, timeout: float | None = None) -> None:
        """Blocks until the thread has ended and its memory is free, or for `timeout` seconds if it is frozen."""
        self._closing = True
        self._commands.put(None)
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        try:
            with torch.no_grad():
                plan = resolve_plan(self._settings, self._checkpoint)
                with _on_device(plan.limits.device):
                    self._serve(plan)
        except _Closed:
            pass
        except Exception as error:
            if not isinstance(error, StartError):
                logger.exception("The engine failed.")
            self._emit(EngineFailed(error))

    def _serve(self, plan: Plan) -> None:
        settings, limits = self._settings, plan.limits
        runner, budget = start_runner(settings, self._checkpoint, plan, self._check_cancelled)
        planner = Planner(
            pages=budget.pages,
            page_size=limits.page_size,
            max_requests=limits.max_requests,
            prefill_budget=plan.prefill_budget,
            split_prompts=settings.chunked_prefill_size != -1,
            reuse_prefixes=not settings.disable_radix_cache,
            pacer=make_pacer(settings, plan),
        )
        pool_tokens = budget.pages * limits.page_size
        pool_tokens = min(pool_tokens, settings.max_total_tokens or pool_tokens)
        self._emit(
            EngineInfo(limits.context_length, pool_tokens, limits.max_requests, plan.describe(), budget.describe())
        )
        StepLoop(planner, runner, self._emit, not settings.disable_overlap_schedule).run(self._commands, self._beat)

    def _beat(self, busy_since: float | None) -> None:
        self._busy_since = busy_since

    def _check_cancelled(self) -> None:
        if self._closing:
            raise _Closed


@contextmanager
def _on_device(device: torch.device) -> Iterator[None]:
    """On a GPU all work goes to one stream of the engine's own, and its memory goes back to the driver afterwards."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Both of these hold for this thread only.
        torch.cuda.set_stream(torch.cuda.Stream(device))
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the model alive.
        raise
    finally:
        if device.type == "cuda":
            try:
                torch.cuda.current_stream().synchronize()
                torch.cuda.empty_cache()
            except RuntimeError as error:  # After a fault on the device, every call fails.
                logger.warning("The GPU's memory could not be released: %s", error)
