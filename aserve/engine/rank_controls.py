"""One rank's part in each control. All ranks run it together, with no step in flight, and agree on the outcome."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol, assert_never

import torch

from aserve.engine.distributed.agreement import Exchange
from aserve.engine.lora import LoRASlots
from aserve.engine.memory_release import ReleasableMemory
from aserve.engine.plan import Plan
from aserve.engine.weight_update import WeightUpdater, receive_tensors
from aserve.errors import StartError, first_line
from aserve.messages import (
    PARTLY_WRITTEN,
    STILL_JOINING,
    STILL_PARTLY_WRITTEN,
    Continue,
    ControlOp,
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
)
from aserve.models.decoder import Decoder
from aserve.models.vision.tower import VisionTower

if TYPE_CHECKING:
    from aserve.engine.distributed.trainer_group import TrainerGroup

logger = logging.getLogger(__name__)


class Runner(Protocol):
    def capture_graphs(self, check_cancelled: Callable[[], None]) -> None: ...

    def drop_graphs(self) -> None: ...

    def dummy_run(self, decode_tokens: int, prompt_tokens: int, top_logprobs: bool = False) -> None: ...


class RankControls:
    def __init__(
        self, plan: Plan, model: Decoder, tower: VisionTower | None, lora: LoRASlots | None, exchange: Exchange
    ) -> None:
        self._plan, self._model, self._tower, self._lora, self._exchange = plan, model, tower, lora, exchange
        self._updater = WeightUpdater(model, tower, plan)
        self._groups: dict[str, TrainerGroup] = {}
        self._received: deque[dict[str, torch.Tensor]] = deque()  # The broadcasts of updates that wait, oldest first.
        self._unwritten: set[str] = set()  # The tensors of failed updates, until they come again.
        self._memory = {"weights": ReleasableMemory(keeps_contents=True), "kv_cache": ReleasableMemory(False)}
        self._released: set[str] = set()

    def run(self, op: ControlOp, runner: Runner) -> str | None:
        """Returns why nothing was changed, or None."""
        try:
            match op:
                case FlushCache() | Pause() | Continue():
                    pass  # These concern only the step scheduler.
                case UpdateWeights() | UpdateFromTensors() | UpdateFromGroup():
                    self._update(op)
                case JoinGroup():
                    self._join(op)
                case LeaveGroup():
                    self._group(op.group_name)
                    del self._groups[op.group_name]
                case LoadAdapter():
                    assert self._lora
                    with self._together():
                        adapter = self._lora.read(op.path)
                    self._lora.adapters[op.adapter] = adapter
                case UnloadAdapter():
                    assert self._lora
                    del self._lora.adapters[op.adapter]
                case ReleaseMemory():
                    self._release(op.tags, runner)
                case ResumeMemory():
                    self._resume(op.tags, runner)
                case _:
                    assert_never(op)
        except StartError as refusal:
            return str(refusal)
        finally:
            if self._plan.limits.device.type == "cuda":  # The caller may change its tensors, or take the memory.
                torch.cuda.current_stream().synchronize()
        return None

    @contextmanager
    def _together(self) -> Iterator[None]:
        """If the block fails on any rank, it raises StartError on all."""
        error = None
        try:
            yield
        except StartError as refusal:
            error = str(refusal)
        except torch.OutOfMemoryError:
            error = f"The memory of {self._plan.limits.device} ran out; free what else holds it, and try again."
        except Exception as fault:  # A caller's files and tensors can be wrong in more ways than have a check.
            logger.warning("A control failed.", exc_info=True)
            error = f"It failed with {first_line(fault).rstrip('.')}."
        if first_error := next(filter(None, self._exchange(error)), None):
            raise StartError(first_error)

    def _update(self, op: UpdateWeights | UpdateFromTensors | UpdateFromGroup) -> None:
        """Every rank checks before any writes. A broadcast is received first, or its sender would wait for ever."""
        with self._together():
            tensors = {}
            if not isinstance(op, UpdateWeights):
                tensors = self._gather(op) if isinstance(op, UpdateFromTensors) else self._receive(op)
            if "weights" in self._released:
                raise StartError("The weights' memory is released; resume it first.")
            write, names = (
                self._updater.from_disk(op) if isinstance(op, UpdateWeights) else self._updater.from_tensors(tensors)
            )
            if op.check_only and isinstance(op, UpdateFromGroup) and not op.abort_all_requests:
                tensors = {name: tensor.cpu() for name, tensor in tensors.items()}  # Steps need the device's memory.
        if op.check_only:
            if isinstance(op, UpdateFromGroup):
                self._received.append(tensors)
            return
        is_written = False
        with suppress(torch.OutOfMemoryError):  # Converting a matrix takes memory, which a trainer may have.
            write()
            is_written = True
        if not all(self._exchange(is_written)):
            self._unwritten |= names
            raise StartError(PARTLY_WRITTEN)
        self._unwritten = set() if isinstance(op, UpdateWeights) else self._unwritten - names
        if self._unwritten:
            logger.warning("Requests wait for %d tensor(s), such as %s.", len(self._unwritten), min(self._unwritten))
            raise StartError(STILL_PARTLY_WRITTEN)

    def _gather(self, op: UpdateFromTensors) -> dict[str, torch.Tensor]:
        """Only rank 0 has the caller's tensors."""
        tensors, device = dict(op.tensors or {}), self._plan.limits.device
        if not self._exchange(bool(tensors))[0]:
            raise StartError("The update was withdrawn.")
        for source in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(source)  # The trainer's streams are not ours.
        if (communicator := self._plan.tp_group.communicator) is None:
            return tensors
        if self._plan.tp_group.rank:
            return receive_tensors(op.specs, communicator.broadcast, device)
        for spec in op.specs:
            communicator.broadcast(tensors[spec.name].to(device).contiguous())
        return tensors

    def _receive(self, op: UpdateFromGroup) -> dict[str, torch.Tensor]:
        """A trainer broadcasts only once, so an update that had a `check_only` pass takes what that received."""
        if self._received and not op.check_only:
            return self._received.popleft()
        group = self._group(op.group_name)
        try:
            return receive_tensors(op.specs, group.receive, group.device)
        except RuntimeError as error:
            del self._groups[op.group_name]
            raise StartError(f"The broadcast failed ({first_line(error)}); make the group again.") from error

    def _join(self, op: JoinGroup) -> None:
        from aserve.engine.distributed.trainer_group import TrainerGroup

        device, tp_group = self._plan.limits.device, self._plan.tp_group
        if op.backend == "nccl" and device.type != "cuda":
            raise StartError("The backend nccl needs a GPU; use gloo.")
        if op.rank_offset + tp_group.size > op.world_size:
            raise StartError(f"world_size must leave room for {tp_group.size} rank(s) from rank_offset on.")
        if op.group_name not in self._groups or self._groups[op.group_name].join != op:
            self._groups[op.group_name] = TrainerGroup(op, tp_group.rank, device)
        backend = self._groups[op.group_name].backend
        if not all(self._exchange(backend.done())):
            raise StartError(STILL_JOINING)
        error = backend.exception()
        if first_error := next(filter(None, self._exchange(error and first_line(error))), None):
            del self._groups[op.group_name]
            raise StartError(f"The trainer's group could not be joined ({first_error}).")

    def _group(self, name: str) -> "TrainerGroup":
        if name not in self._groups:
            raise StartError(f"There is no group {name!r}; call /init_weights_update_group first.")
        return self._groups[name]

    def _release(self, tags: tuple[str, ...], runner: Runner) -> None:
        """Memory comes back at other addresses, so the graphs go with any tag."""
        model = self._model
        runner.drop_graphs()
        if "weights" in tags:
            self._memory["weights"].release(
                model.weights.tensors + (self._tower.weights.tensors if self._tower else [])
            )
        if "kv_cache" in tags:
            self._memory["kv_cache"].release(layer.cache.storage for layer in model.attention_layers)
        self._released.update(tags)
        if self._plan.limits.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _resume(self, tags: tuple[str, ...], runner: Runner) -> None:
        if not self._released:
            return
        if self._plan.limits.device.type == "cuda":
            torch.cuda.empty_cache()  # A trainer in this process caches its freed memory for another stream.
        with self._together():
            for tag in self._memory.keys() & tags:
                self._memory[tag].resume()
        if self._released <= {*tags}:
            runner.drop_graphs()
            with self._together():
                if self._plan.limits.device.type == "cuda":  # Claims the largest step's memory, as the start did.
                    runner.dummy_run(self._plan.max_samples, self._plan.prefill_budget, top_logprobs=True)
                runner.capture_graphs(lambda: None)
        self._released.difference_update(tags)
