"""Tensor parallelism: one process for each rank of the TP group.

Rank 0, the leader, has the actors and the scheduler. It broadcasts each step to the followers, which run the same model
runner. Three channels join the ranks:

- JSON over sockets, for the rendezvous, heartbeats and small agreements (`rendezvous`, `heartbeat`);
- a gloo process group for the steps (`steps`);
- an NCCL or gloo process group for the model's collectives (`collectives`).
"""
