"""When each control runs, and what it means for the requests. The executor does its part on the device."""

from collections.abc import Callable
from typing import assert_never

from msgspec.structs import replace

from aserve.messages import (
    PARTLY_WRITTEN,
    STILL_PARTLY_WRITTEN,
    Continue,
    Control,
    ControlDone,
    Event,
    FlushCache,
    JoinGroup,
    LeaveGroup,
    LoadAdapter,
    Pause,
    ReleaseMemory,
    ResumeMemory,
    UnloadAdapter,
    UpdateFromGroup,
    UpdateFromTensors,
    UpdateWeights,
    WeightUpdate,
)
from aserve.scheduling.step_scheduler import StepScheduler

_RUNNING = "Requests are running."


class Controls:
    def __init__(
        self,
        scheduler: StepScheduler,
        execute: Callable[[Control], str | None],
        abort_all: Callable[[], None],
        emit: Callable[[Event], None],
    ) -> None:
        self._scheduler, self._execute, self._abort_all, self._emit = scheduler, execute, abort_all, emit
        self._is_paused = False
        self._is_partly_written = False
        self._released: set[str] = set()
        self.pending: list[Control] = []  # They wait for requests to end.

    @property
    def allows_steps(self) -> bool:
        return not (self._is_paused or self._released or self._is_partly_written)

    @property
    def has_ready(self) -> bool:
        return any(map(self._is_ready, self.pending))

    def add(self, control: Control) -> None:
        """Like `run_ready`, it needs every launched step to have been collected."""
        if isinstance(op := control.op, WeightUpdate) and not self._scheduler.is_idle:
            # No request is aborted or held for an update that will be refused.
            affects_requests = op.abort_all_requests or not self._is_ready(control)
            if affects_requests and (error := self._execute(Control(control.id, replace(op, check_only=True)))):
                self._emit(ControlDone(control.id, error))
                return
            if op.abort_all_requests:
                self._abort_all()
        if isinstance(control.op, UnloadAdapter):  # Its requests may queue behind one that needs its slot.
            self._scheduler.lora_slots.pinned.discard(control.op.adapter)
        self.pending.append(control)
        self.run_ready()

    def run_ready(self) -> None:
        while control := next(filter(self._is_ready, self.pending), None):
            self.pending = [other for other in self.pending if other is not control]
            self._emit(ControlDone(control.id, self._run(control)))
        self._scheduler.is_draining = any(isinstance(control.op, WeightUpdate) for control in self.pending)

    def _is_ready(self, control: Control) -> bool:
        if isinstance(control.op, UpdateFromTensors) and not control.op.tensors:  # Withdrawn, so it is only refused.
            return True
        if isinstance(control.op, WeightUpdate):  # No output mixes two versions, unless a pause asks for that.
            return not (self.allows_steps and self._scheduler.has_begun_requests)
        if isinstance(control.op, UnloadAdapter):
            return all(sequence.request.adapter != control.op.adapter for sequence in self._scheduler.live())
        return True

    def _run(self, control: Control) -> str | None:
        """Returns why nothing was changed, or None."""
        if error := self._refusal(control):
            return error
        scheduler, op = self._scheduler, control.op
        error = None if isinstance(op, Pause | Continue) else self._execute(control)
        if error and error != STILL_PARTLY_WRITTEN:
            self._is_partly_written |= error == PARTLY_WRITTEN
            return error
        match op:
            case FlushCache():
                scheduler.reset_prefix_cache()
            case UpdateWeights() | UpdateFromTensors() | UpdateFromGroup():
                self._is_partly_written = error == STILL_PARTLY_WRITTEN
                scheduler.reset_prefix_cache()
            case Pause():
                self._is_paused = True
                if op.mode == "abort":
                    self._abort_all()
                elif op.mode == "retract":
                    scheduler.retract_all()
            case Continue():
                self._is_paused = False
            case ReleaseMemory():
                self._released.update(op.tags)
                scheduler.reset_prefix_cache()
            case ResumeMemory():
                self._released.difference_update(op.tags)
            case LoadAdapter():
                if op.pinned:
                    scheduler.lora_slots.pinned.add(op.adapter)
            case UnloadAdapter():
                scheduler.lora_slots.forget(op.adapter)
            case JoinGroup() | LeaveGroup():
                pass
            case _:
                assert_never(op)
        return None

    def _refusal(self, control: Control) -> str | None:
        is_busy = not self._scheduler.is_idle if self.allows_steps else bool(self._scheduler.running)
        return _RUNNING if is_busy and isinstance(control.op, FlushCache | ReleaseMemory) else None
