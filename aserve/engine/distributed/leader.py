"""Rank 0's worker: it starts its node's follower processes, and ends the TP group when its engine ends."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import NamedTuple, Self

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.collectives import ProcessGroups
from aserve.engine.distributed.heartbeat import Ended, heartbeat_seconds
from aserve.engine.distributed.process import FollowerProcess
from aserve.engine.distributed.rendezvous import LeaderPeers
from aserve.engine.distributed.steps import BroadcastingExecutor
from aserve.engine.distributed.worker import NETWORK_REMEDY, Worker, share_cores
from aserve.engine.plan import Plan
from aserve.engine.runner import ModelRunner
from aserve.engine.startup.resolve import check_enough_gpus
from aserve.errors import EngineError, StartError
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class _Stage(NamedTuple):
    """A part of the start in which the ranks run collectives, which hang rather than fail if the network is wrong."""

    name: str
    seconds: float  # The longest that it may go without progress.
    flag: str
    last_progress: float


class Leader(Worker):
    """A context manager, entered and left on the engine's thread."""

    peers: LeaderPeers

    def __init__(
        self, settings: EngineSettings, stalled_seconds: Callable[[], float], fail: Callable[[Exception], None]
    ) -> None:
        """`fail` is called, on any thread, with each failure that the engine's thread does not raise itself."""
        super().__init__(LeaderPeers(settings, self._on_end))
        self._settings = settings
        self._stalled_seconds = stalled_seconds
        self._fail = fail
        self._serving = False
        self._stage: _Stage | None = None
        self._engine_raised = False
        self._processes: list[FollowerProcess] = []

    def __enter__(self) -> Self:
        if self._settings.node_rank:
            raise StartError("Only node 0 takes requests; on the other nodes, run the `aserve serve` command.")
        self._torch_threads = torch.get_num_threads()
        if address := self._settings.rendezvous:
            self.peers.listen(*address)
        threading.Thread(target=self._run_watchdog, name="aserve-watchdog", daemon=True).start()
        return self

    def join(self, plan: Plan, checkpoint: Checkpoint) -> Plan:
        settings = replace(self._settings, revision=checkpoint.revision)  # A push to the hub must not part the ranks.
        check_enough_gpus(settings, plan.limits.device)
        for rank in range(1, settings.ranks_per_node):
            process = FollowerProcess(settings, rank, leader_host=self.peers.host)
            self._processes.append(process)
            self.peers.add_follower(rank, process.connection)
        if settings.nnodes > 1:
            logger.info("Waiting for the other nodes at %s.", settings.dist_init_addr)
        self.peers.wait_for_followers()
        share_cores(plan, settings.ranks_per_node)
        return super().join(plan, checkpoint)

    def _connect(self, device: torch.device) -> ProcessGroups:
        self._stage = _Stage("connecting", self._settings.dist_timeout, "--dist-timeout", time.monotonic())
        try:
            return super()._connect(device)
        finally:
            self._stage = None

    def loaded_barrier(self) -> None:
        """From here on a rank may also be compiling, so the longer of the two limits applies."""
        super().loaded_barrier()
        settings = self._settings
        seconds, flag = max(
            (settings.dist_timeout, "--dist-timeout"), (settings.watchdog_timeout, "--watchdog-timeout")
        )
        self._stage = _Stage("warming up", seconds, flag, time.monotonic())

    def note_progress(self) -> None:
        """Raises `Ended` if the TP group has ended."""
        self.peers.check()
        if self._stage:
            self._stage = self._stage._replace(last_progress=time.monotonic())

    def lead(self, runner: ModelRunner) -> BroadcastingExecutor:
        self.ready_barrier()
        self._stage = None
        self._serving = True
        assert self.process_groups is not None
        return BroadcastingExecutor(runner, self.process_groups.control)

    def stop(self) -> None:
        """Ends the TP group from any thread, which also frees an engine that waits for other ranks."""
        self._end_if_stalled()  # After a step that hung, the other nodes must exit with an error.
        self.peers.end(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """Swallows an error that only follows from the TP group's end, whose cause went to `fail`."""
        reported = isinstance(error, Ended) or (isinstance(error, Exception) and self.peers.caused_by_end(error))
        if isinstance(error, Exception) and not reported:
            self._engine_raised = True
            self.peers.report_failure(error)
        self.peers.end(None)
        self.peers.wait_closed()
        self.peers.stop_listening()
        self._kill_and_abort()  # Again, for what `join` has created since the TP group ended.
        for process in self._processes:
            process.wait()
        self.process_groups = None
        if torch.get_num_threads() != self._torch_threads:
            torch.set_num_threads(self._torch_threads)
        return reported

    def _run_watchdog(self) -> None:
        """A rank whose GPU hangs still sends heartbeats, so the steps are timed too."""
        while not self.peers.ended.wait(heartbeat_seconds(self._settings)):
            self._end_if_stalled()

    def _end_if_stalled(self) -> None:
        limit = self._settings.watchdog_timeout
        if self._stalled_seconds() > limit:
            self.peers.end(f"The ranks are frozen: one step has taken more than {limit:g} s (--watchdog-timeout).")
        if (stage := self._stage) and time.monotonic() - stage.last_progress > stage.seconds:
            self.peers.end(
                f"The ranks have hung for {stage.seconds:g} s while {stage.name} ({stage.flag}); {NETWORK_REMEDY}."
            )

    def _on_end(self, cause: str | None) -> None:
        # Requests must fail before the abort, which lets the step in flight finish with garbage.
        if cause is not None and not self._engine_raised:
            self._fail(EngineError(cause) if self._serving else StartError(cause))
        self.peers.stop_listening()
        self._kill_and_abort()

    def _kill_and_abort(self) -> None:
        for process in self._processes:
            process.kill()
        if process_groups := self.process_groups:
            process_groups.abort()
