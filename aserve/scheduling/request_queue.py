"""The waiting requests, in the order in which they get places in the batch."""

import itertools
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from aserve.messages import Share
from aserve.scheduling.sequence import Sequence

_AGING_SECONDS = 10.0
_LOOKAHEAD = 8  # Requests of one share that `upcoming` shows.


class _Node:
    """One share, for as long as any of its requests waits or runs."""

    __slots__ = ("children", "entry", "line", "num_running", "parent", "share", "waiting")

    def __init__(self, parent: "_Node | None", share: Share) -> None:
        self.parent = parent
        self.share = share
        self.num_running = 0
        self.children: dict[Share, _Node] = {}
        self.line: list[_Entry] = []  # The children that have waiting requests, sorted.
        self.entry: _Entry | None = None  # In the parent's line.
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()  # Only in a node without children.


_Entry = tuple[int, int, int, _Node]  # Priority, running requests, and a ticket that breaks ties.


class RequestQueue:
    """Hierarchical fair queuing: each request's `shares` are its path in a tree, such as client, then user.

    At each level the next place goes to the share with the best priority, then the fewest running requests, then the
    longest wait. Within a share it is first come, first served. The work is per request, never per step.
    """

    def __init__(self) -> None:
        self._root = _Node(None, Share(0, None))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()  # Oldest first.
        self._tickets = itertools.count()
        self._oldest_started_at = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[int]:
        return iter(self._waiting)

    def get(self, key: int) -> Sequence | None:
        return self._waiting.get(key)

    def add(self, sequence: Sequence) -> None:
        """A retracted request goes back to the front of its share."""
        key, node = sequence.request.key, self._node_of(sequence)
        for waiting in (self._waiting, node.waiting):
            waiting[key] = sequence
            waiting.move_to_end(key, last=not sequence.retractions)
        self._update(node, 0)

    def remove(self, sequence: Sequence) -> None:
        self._update(self._pop(sequence), 0)

    def start(self, sequence: Sequence) -> None:
        """It leaves the queue, and counts as running until `release`."""
        if sequence is next(iter(self._waiting.values())):
            self._oldest_started_at = time.monotonic()
        self._update(self._pop(sequence), 1)

    def release(self, sequence: Sequence) -> None:
        self._update(self._node_of(sequence), -1)

    def peek(self) -> Sequence:
        """The request whose turn it is. So that no priority starves, that is now and then simply the oldest."""
        node = self._root
        while node.line:
            node = node.line[0][-1]
        best, oldest = next(iter(node.waiting.values())), next(iter(self._waiting.values()))
        if best is not oldest and _priorities(best) != _priorities(oldest):
            passed_over_since = max(oldest.arrived_at, self._oldest_started_at)
            if time.monotonic() - passed_over_since > _AGING_SECONDS:
                return oldest
        return best

    def first_retracted(self) -> Sequence | None:
        oldest = next(iter(self._waiting.values()), None)
        return oldest if oldest and oldest.retractions else None

    def upcoming(self) -> Iterator[Sequence]:
        """The first few requests of each share, in the shares' order. The queue must not change meanwhile."""
        return _upcoming(self._root)

    def _pop(self, sequence: Sequence) -> _Node:
        key, node = sequence.request.key, self._node_of(sequence)
        del self._waiting[key], node.waiting[key]
        return node

    def _node_of(self, sequence: Sequence) -> _Node:
        node = self._root
        for share in sequence.request.shares:
            node = node.children.get(share) or node.children.setdefault(share, _Node(node, share))
        return node

    def _update(self, node: _Node, started: int) -> None:
        """Give the node and its ancestors their places in line, after a change to what waits or runs in it."""
        while parent := node.parent:
            node.num_running += started
            is_waiting = bool(node.waiting or node.line)
            if node.entry and (started or not is_waiting):
                del parent.line[bisect_left(parent.line, node.entry)]
                node.entry = None
            if is_waiting and not node.entry:
                node.entry = (node.share.priority, node.num_running, next(self._tickets), node)
                insort(parent.line, node.entry)
            if not (is_waiting or node.num_running):
                del parent.children[node.share]
            node = parent


def _priorities(sequence: Sequence) -> list[int]:
    return [share.priority for share in sequence.request.shares]


def _upcoming(node: _Node) -> Iterator[Sequence]:
    yield from itertools.islice(node.waiting.values(), _LOOKAHEAD)
    for *_, child in node.line:
        yield from _upcoming(child)
