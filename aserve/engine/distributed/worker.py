"""What the leader and the followers all do to join the TP group."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from aserve.checkpoint.folder import Checkpoint, read_json
from aserve.engine.distributed.collectives import ProcessGroups
from aserve.engine.distributed.heartbeat import rank_name
from aserve.engine.distributed.rendezvous import Peers, first_difference
from aserve.engine.plan import Plan
from aserve.errors import StartError, first_line
from aserve.layers.parallel import thread_communicator

NETWORK_REMEDY = (
    "set NCCL_DEBUG=INFO to see why, and try NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to pick the network, or "
    "NCCL_P2P_DISABLE=1"
)
_PER_COPY_FIELDS = {"_name_or_path", "transformers_version"}  # Copies of one config.json may differ in these.


class Worker:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.process_groups: ProcessGroups | None = None

    def join(self, plan: Plan, checkpoint: Checkpoint) -> Plan:
        """Call it on the engine's thread and stream. Returns the plan with a communicator and rank 0's choices."""
        peers, device = self.peers, plan.limits.device
        facts = _config(checkpoint, "the model")
        if plan.speculation and plan.speculation.draft:
            facts |= _config(plan.speculation.draft.checkpoint, "the draft")
        facts["torch's version"] = str(torch.__version__)
        facts["the kind of device"] = device.type
        facts["the format of the weights"] = plan.weight_format
        self._require_same(facts)
        if len(commits := set(filter(None, peers.exchange(checkpoint.revision)))) > 1:
            peers.end(f"The ranks have different commits of the model ({', '.join(sorted(commits))}); give --revision.")
            peers.check()
        # The default limits depend on the card, and the cards may differ.
        max_requests, prefill_budget = min(peers.exchange([plan.limits.max_requests, plan.prefill_budget]))
        plan = plan.with_step_size(max_requests, prefill_budget)
        seed, graph_sizes = peers.exchange([plan.seed, plan.wanted_graph_sizes])[0]
        process_groups = self._connect(device)
        thread_communicator.set(process_groups.data)
        tp_group = replace(plan.tp_group, communicator=process_groups.data)
        return replace(plan, seed=seed, wanted_graph_sizes=tuple(graph_sizes), tp_group=tp_group)

    def _connect(self, device: torch.device) -> ProcessGroups:
        try:
            self.process_groups = process_groups = ProcessGroups(self.peers, device)
            process_groups.warm_up(device, self.peers.settings.tp_size)
        except (RuntimeError, OSError) as error:
            if self.peers.caused_by_end(error):
                self.peers.check()
            raise StartError(f"The ranks cannot connect ({first_line(error)}); {NETWORK_REMEDY}.") from error
        return process_groups

    def loaded_barrier(self) -> None:
        """Ranks may load minutes apart. Here one waits for as long as the others live, which no collective could."""
        self.peers.exchange(None)

    def ready_barrier(self) -> None:
        """Waits until every rank has warmed up."""
        self.peers.exchange(None)
        self.peers.broadcast(ready=True)

    def _require_same(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.peers.exchange(facts)
        for rank, theirs in enumerate(others, 1):
            if difference := first_difference(first, theirs, rank_name(self.peers.settings, rank)):
                self.peers.end(difference)
                self.peers.check()


def share_cores(plan: Plan, ranks_per_node: int) -> None:
    """Ranks that each took all of a CPU's cores would spend their time waiting for one another."""
    if plan.limits.device.type == "cpu" and ranks_per_node > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // ranks_per_node, 1))


def _config(checkpoint: Checkpoint, owner: str) -> dict[str, Any]:
    stored = read_json(checkpoint.folder / "config.json")
    return {f"{name} of {owner}'s config": value for name, value in stored.items() if name not in _PER_COPY_FIELDS}
