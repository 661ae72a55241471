"""CUDA graphs for padded sizes, all in one memory pool."""

import ctypes
from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch

# Libraries set themselves up on first use, which a capture cannot record. So some sizes up to this first run eagerly.
_MAX_WARM_UP_SIZE = 512
# Beside their pool, graphs take GPU memory in the driver. On an H100, instantiating one took about 4 KiB for each
# kernel node. The rest of this is a margin.
_NODE_BYTES = 10 << 10
LEAST_DRIVER_BYTES = 256 << 20
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation.


def decode_sizes(largest: int) -> list[int]:
    return _up_to(largest, [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)])


def prefill_sizes(largest: int) -> list[int]:
    return _up_to(largest, [16, 32, *range(64, 1280, 64), *range(1280, 2560, 128), *range(2560, largest, 256)])


def _up_to(largest: int, sizes: list[int]) -> list[int]:
    return [size for size in sizes if size < largest] + [largest] if largest else []


def measure_graphs(largest: Iterable[tuple[Callable[[], None], int]]) -> int:
    """The bytes that graphs will take, from the work of the largest of each kind and the number of that kind.

    The work must have run before. It is captured rather than run eagerly, because an eager run can reuse free blocks
    of torch's allocator that a graph's private pool cannot.
    """
    torch.cuda.empty_cache()  # The allocator cannot do this for itself during a capture.
    pool, reserved, graphs, num_nodes = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved(), [], 0
    for work, num_graphs in largest:
        graphs.append(graph := torch.cuda.CUDAGraph(keep_graph=True))  # The pool lasts only as long as its graphs.
        _record(graph, work, pool)
        num_nodes += num_graphs * _count_nodes(graph)
    return torch.cuda.memory_reserved() - reserved + max(num_nodes * _NODE_BYTES, LEAST_DRIVER_BYTES)


def _count_nodes(graph: torch.cuda.CUDAGraph) -> int:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    if status := driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes failed with CUDA error {status}.")
    return count.value


def _record(graph: torch.cuda.CUDAGraph, work: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> None:
    graph.capture_begin(pool, capture_error_mode="thread_local")  # A host may use the GPU on other threads.
    try:
        work()
    finally:
        graph.capture_end()


class CudaGraphs:
    """One graph for each of several sizes of the same work. None may return a tensor: their memory overlaps."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def capture(self, size: int, work: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> None:
        if size <= _MAX_WARM_UP_SIZE and (size.bit_count() == 1 or not self._graphs):
            work()
        graph = torch.cuda.CUDAGraph()
        try:
            _record(graph, work, pool)
        except torch.AcceleratorError as error:
            if getattr(error, "error_code", None) == _OUT_OF_MEMORY:
                raise torch.OutOfMemoryError("The driver has no memory for a CUDA graph.") from error
            raise
        self._graphs[size] = graph
        self._sizes = sorted(self._graphs)

    def clear(self) -> None:
        self._sizes, self._graphs = [], {}

    def fit(self, size: int) -> int | None:
        """The smallest captured size that holds `size`."""
        index = bisect_left(self._sizes, size)
        return self._sizes[index] if index < len(self._sizes) else None

    def run(self, size: int, work: Callable[[int], None]) -> None:
        """Replays the graph that holds `size`, or else calls `work`."""
        if padded := self.fit(size):
            self.replay(padded)
        else:
            work(size)

    def replay(self, size: int) -> None:
        self._graphs[size].replay()
