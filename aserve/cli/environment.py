"""What the command changes in its process before anything else runs. An embedding host keeps its own ways."""

import io
import os
import sys
from typing import Any

# How long an idle OpenMP thread spins before it sleeps. With the default of 300,000, torch's threads keep a core that
# they share with another process from the very thread that they wait for.
_SPIN_COUNT = "3000"
# On the CPU, oneDNN compiles a matmul primitive of about half a megabyte for each number of tokens. oneDNN and torch's
# ideep each cache the last 1,024, and steps come in enough sizes to fill both caches.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


class _LossyFile(io.FileIO):
    """A full disk or a reader that has gone costs the log its lines, but does not stop the server."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def prepare_process() -> None:
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a socket would take a closed stream's number.
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is sys.__stderr__:
        encoding = sys.stderr and sys.stderr.encoding
        file = _LossyFile(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(file, encoding or None, errors="backslashreplace", write_through=True)
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
    for name, capacity in _ONEDNN_CACHES.items():
        os.environ.setdefault(name, capacity)
