"""Times candidate tilings of the 4-bit GEMM on a model's four projections, in microseconds.

    python -m bench.tune.weight_only [--model llama-3.1-8b]

The winners go into `_HOPPER_TILINGS` of aserve/kernels/weight_only/linear.py.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from aserve.engine.startup.compiler_pool import compiler_pool
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import compile_only
from aserve.kernels.weight_only.layout import BLOCK_K, PackedWeight
from aserve.kernels.weight_only.linear import gemm
from aserve.layers.quant.integer import PackQuantizedFormat
from bench.shapes import SHAPES

COPIES = 12  # Of each matrix, so that none is still in L2 when its turn comes again.
GEMMS = {  # By rows: block_m, block_n, warps and stages.
    32: [(32, 64, 4, 4), (32, 64, 4, 6), (32, 128, 4, 4)],
    256: [(128, 128, 4, 3), (128, 128, 8, 3), (128, 64, 4, 3), (256, 128, 8, 2)],
}


def candidates(model: str, device: str) -> Iterator[tuple[str, str, list[Callable[[], None]]]]:
    """A case's title, a tiling's name, and its launch for each copy of the matrix."""
    config, empty = SHAPES[model], partial(torch.zeros, dtype=torch.bfloat16, device=device)
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    qkv = hidden + 2 * hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    sizes = {"qkv": (qkv, hidden), "o": (hidden, hidden), "gate_up": (2 * mlp, hidden), "down": (hidden, mlp)}
    for name, (rows, K) in sizes.items():
        weights = [
            PackedWeight.of("int4", PackQuantizedFormat("w4a16").allocate(empty, [rows], K)) for _ in range(COPIES)
        ]
        activation, is_residual = "silu" if name == "gate_up" else None, name in ("o", "down")
        for M, tilings in GEMMS.items():
            operands = [(empty(M, rows // 2 if activation else rows), empty(M, K), weight, None) for weight in weights]
            for block_m, block_n, warps, stages in tilings:
                for split_k in [1] if activation else [1, 2, 4] if M > 32 else [2, 4, 8]:
                    rest = (activation, is_residual, 1.0, Tiling(block_m, block_n, BLOCK_K, warps, stages, split_k))
                    tiling = f"{block_m}x{block_n} w{warps} s{stages} k{split_k}"
                    yield f"{name} {M}", tiling, [partial(gemm, *own, *rest) for own in operands]


def microseconds(launches: list[Callable[[], None]]) -> float:
    launches[0]()  # So that nothing is compiled or loaded within the capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for launch in launches:
        launch()
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / len(launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.1-8b")
    model = parser.parse_args().model
    torch.cuda.set_stream(torch.cuda.Stream())
    cases = list(candidates(model, "cuda"))
    with compiler_pool(torch.device("cuda", 0)), compile_only():  # One after another, they would take minutes.
        for _, _, launches in cases:
            launches[0]()
    times: dict[str, dict[str, float]] = {}
    for case, tiling, launches in cases:
        times.setdefault(case, {})[tiling] = microseconds(launches)
    for case, by_tiling in times.items():
        print(f"{case}:", ", ".join(f"{name} {by_tiling[name]:.1f}" for name in sorted(by_tiling, key=by_tiling.get)))


if __name__ == "__main__":
    main()
