"""Which LoRA adapter has which of the device's slots."""

from collections import Counter, OrderedDict


class SlotTable:
    """An adapter keeps its slot while requests run with it, or if it is pinned. Then the least recently used goes."""

    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(slots)))
        self._slots: OrderedDict[int, int] = OrderedDict()  # By adapter.
        self._users: Counter[int] = Counter()
        self.pinned: set[int] = set()

    def can_acquire(self, adapter: int) -> bool:
        return adapter in self._slots or bool(self._free) or self._victim() is not None

    def acquire(self, adapter: int) -> int:
        if adapter not in self._slots:
            if not self._free:
                victim = self._victim()
                assert victim is not None
                self.forget(victim)
            self._slots[adapter] = self._free.pop()
        self._users[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: int) -> None:
        self._users[adapter] -= 1
        self._slots.move_to_end(adapter)

    def forget(self, adapter: int) -> None:
        """No running request may have it."""
        del self._users[adapter]
        if adapter in self._slots:
            self._free.append(self._slots.pop(adapter))

    def _victim(self) -> int | None:
        return next((one for one in self._slots if not self._users[one] and one not in self.pinned), None)
