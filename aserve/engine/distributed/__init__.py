"""Tensor parallelism: one process for each rank.

Rank 0 has the actors and the planner, and sends each step's plan to the others, which run the same runner. Three kinds
of connection join them: sockets that carry JSON and tell who is alive (`peers`), a gloo group for the plans (`steps`),
and the group for the model's collectives (`collectives`). A follower reaches rank 0 before it imports torch.
"""
