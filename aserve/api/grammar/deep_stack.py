"""A thread with room for llguidance's recursion, which would otherwise overflow the stack and kill the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# llguidance recurses for each link of a chain of rules or `$ref`s. The deepest schemas that it accepts use 200 MiB.
_STACK_BYTES = 512 << 20


class DeepStack:
    """Only touched pages take memory, and each call's thread returns them as it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def run(self, work: Callable[[], T]) -> T:
        with ThreadPoolExecutor(1, "aserve-compile") as pool:
            with self._lock:  # The stack size is process-wide, so it is raised only while this thread starts.
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    result = pool.submit(work)
                finally:
                    threading.stack_size(usual)
            return result.result()
