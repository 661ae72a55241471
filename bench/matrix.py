"""Every family with every attention back end, with and without CUDA graphs and torch.compile, against transformers.

    python -m bench.matrix
    python -m bench.matrix --families gemma2 phi3 --backends flashinfer --compile off

Each family is a random checkpoint of two layers with a published model's head shapes, served in bfloat16 by a process
of its own. A cell agrees if its logprobs are about as close to float32 as those of transformers in bfloat16.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from aserve.attention.flashinfer.builds import Library, build_libraries, device_capability
from aserve.engine.startup.resolve import resolve_plan
from aserve.messages import LogprobParams
from aserve.models.registry import open_checkpoint
from tests.harness import Harness, Reply, random_prompts
from tests.models.shapes import TRUE_SHAPES, save_true_shape
from tests.tiny import DEVICE, oracle_logprobs

BACKENDS = ("triton", "flashinfer", "torch")
SETTINGS = {"dtype": "bfloat16", "max_running_requests": 8, "max_total_tokens": 2048, "chunked_prefill_size": 96}
# Quantiles of the error, and how many times that of transformers each may be. The last is not asked of a mixture of
# experts: rounding sends a few tokens to another expert, in transformers as well, but not the same few.
ALLOWED = {0.5: 2.0, 0.9: 2.0, 1.0: 3.0}


class Column(NamedTuple):
    backend: str
    graphs: bool
    compiled: bool

    def __str__(self) -> str:
        return " ".join([self.backend, *["graphs"] * self.graphs, *["compile"] * self.compiled])

    def engine(self, folder: Path) -> Harness:
        switches = {"disable_cuda_graph": not self.graphs, "enable_torch_compile": self.compiled}
        return Harness(folder, attention_backend=self.backend, **switches, **SETTINGS)


class Cell(NamedTuple):
    text: str
    note: str = ""
    good: bool = False


class Oracle:
    def __init__(self, folder: Path) -> None:
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self._models = [
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(DEVICE)
            for dtype in (torch.float32, torch.bfloat16)
        ]
        self._routed = any("experts" in name for name, _ in self._models[0].named_parameters())
        self._known: dict[tuple[int, ...], torch.Tensor] = {}

    def judge(self, replies: list[Reply]) -> tuple[float, str]:
        """The median error as a multiple of transformers' own, and what is out of bounds, if anything."""
        parts: dict[str, list[torch.Tensor]] = {"prompt": [], "generated": []}
        for reply in replies:
            if reply.finish.reason != "length":
                return torch.nan, reply.finish.message
            ours = torch.tensor([score.logprob for score in (*reply.prefill.logprobs, *reply.logprobs)])
            exact, narrow = self._logprobs((*reply.request.prompt, *reply.tokens))[:, -len(ours) :]
            errors = (torch.stack([ours, narrow]) - exact).abs()
            parts["prompt"].append(errors[:, : -len(reply.tokens)])
            parts["generated"].append(errors[:, -len(reply.tokens) :])
        ratios = {}
        for (part, pieces), quantile in itertools.product(parts.items(), ALLOWED):
            ours, theirs = torch.cat(pieces, 1).quantile(quantile, dim=1).tolist()
            ratios[part, quantile] = ours / theirs
        faults = [
            f"quantile {quantile} of the {part} tokens' error is {ratio:.1f} times that of transformers"
            for (part, quantile), ratio in ratios.items()
            if not (ratio <= ALLOWED[quantile] or (self._routed and quantile == 1.0))
        ]
        return max(ratios[part, 0.5] for part in parts), "; ".join(faults)

    def _logprobs(self, tokens: tuple[int, ...]) -> torch.Tensor:
        """Of each token but the first, in float32 and in bfloat16."""
        if tokens not in self._known:
            places = (torch.arange(len(tokens) - 1), torch.tensor(tokens[1:]))
            self._known[tokens] = torch.stack([oracle_logprobs(model, tokens)[places] for model in self._models])
        return self._known[tokens]


def traffic(engine: Harness) -> list[Reply]:
    """Chunks beside decodes across the window's edge, a batch that shrinks to one, then hits on a shared prefix."""
    prompts = random_prompts(1, 23, 25, 72, 200)
    scored = LogprobParams(prompt_start=0)
    replies = engine.run([engine.request(prompt, 30 - 5 * index, scored) for index, prompt in enumerate(prompts)])
    return replies + engine.generate([prompts[-1][:150] + prompt for prompt in prompts[:2]], 10)


def run_cell(folder: Path, column: Column, oracle: Oracle) -> Cell:
    engine = column.engine(folder)
    planned = resolve_plan(engine.settings, open_checkpoint(str(folder)))
    if unbuilt := sorted(map(str, missing_libraries(folder, column))):
        return Cell("not run", f"not built: {', '.join(unbuilt)}; add --build")
    with engine:
        ratio, fault = oracle.judge(traffic(engine))
    plan: Any = engine.info.plan
    fallbacks = dict.fromkeys(
        f"{kind['backend']}, {kind['fallback']}" for kind in plan["attention"] if kind["fallback"]
    )
    if plan["attention"] != planned.describe()["attention"]:  # The self-check rejected what the plan had promised.
        fault = "; ".join(fallbacks)
    if fault:
        return Cell("FAILED", fault)
    if column.graphs and not plan["decode_graph_size"]:
        fallbacks["eager, because the torch back end cannot be captured" if DEVICE == "cuda" else "eager: no GPU"] = (
            None
        )
    return Cell(f"{ratio:.2f}", "; ".join(fallbacks), good=True)


def missing_libraries(folder: Path, column: Column) -> set[Library]:
    plan = resolve_plan(column.engine(folder).settings, open_checkpoint(str(folder)))
    wanted = {library for spec, choice in plan.attention.items() for library in choice.libraries(spec)}
    return {library for library in wanted if not library.is_built(device_capability(plan.limits.device))}


def save(folder: Path, family: str, tiny: bool) -> None:
    if not folder.exists():
        save_true_shape(folder, family, tiny)


def work(folder: Path, family: str, tiny: bool, columns: list[Column], results: Connection) -> None:
    """Ends at the first exception: after a fault on the device, a process can do nothing more."""
    try:
        save(folder, family, tiny)
        oracle = Oracle(folder)
        for column in columns:
            results.send((run_cell(folder, column, oracle), True))
    except Exception as error:
        traceback.print_exc(limit=-6)
        results.send((Cell("FAILED", f"{type(error).__name__}: {error}".splitlines()[0][:200]), False))


def run_row(folder: Path, family: str, columns: list[Column], options: argparse.Namespace, began: float) -> list[Cell]:
    context, cells = multiprocessing.get_context("spawn"), list[Cell]()
    while len(cells) < len(columns) and time.monotonic() < began + options.timeout:
        results, sender = context.Pipe(duplex=False)
        left = columns[len(cells) :]
        worker = context.Process(target=work, args=(folder, family, options.tiny, left, sender), daemon=True)
        worker.start()
        sender.close()
        for column in left:
            cell, alive = Cell("FAILED", "timed out"), False
            try:
                if results.poll(min(options.cell_timeout, began + options.timeout - time.monotonic())):
                    cell, alive = results.recv()
            except EOFError:
                cell = Cell("FAILED", "the process died")
            cells.append(cell)
            print(f"{time.monotonic() - began:5.0f} s  {family}, {column}: {cell.text} {cell.note}", flush=True)
            if not alive:
                break
        worker.join(3 * alive)
        worker.kill()
        worker.join()
    return cells + [Cell("not run", "out of time")] * (len(columns) - len(cells))


def table(rows: dict[str, list[Cell]], columns: list[Column]) -> str:
    notes = list(dict.fromkeys(cell.note for cells in rows.values() for cell in cells if cell.note))
    lines = [["Family", *map(str, columns)], ["---"] * (len(columns) + 1)]
    for family, cells in rows.items():
        lines.append([family, *(c.text + (f" ({notes.index(c.note) + 1})" if c.note else "") for c in cells)])
    footnotes = [f"{number}. {note}" for number, note in enumerate(notes, 1)]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *footnotes])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=TRUE_SHAPES, default=list(TRUE_SHAPES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--graphs", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--compile", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--build", action="store_true", help="First build the FlashInfer libraries that are missing.")
    parser.add_argument("--tiny", action="store_true", help="Tiny heads, for a CPU.")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="Families at a time.")
    parser.add_argument("--cell-timeout", type=float, default=180, metavar="SECONDS")
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="For all cells together.")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    os.environ.update(OMP_NUM_THREADS="1", TQDM_DISABLE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")  # For the workers.
    columns = [
        Column(backend, graphs == "on", compiled == "on")
        for backend, compiled, graphs in itertools.product(options.backends, options.compile, options.graphs)
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.workers) as pool:
        folders = {family: Path(scratch, family) for family in options.families}
        if options.build and DEVICE == "cuda":
            libraries = set()
            for family, folder in folders.items():
                save(folder, family, options.tiny)
                libraries |= missing_libraries(folder, Column("flashinfer", True, False))
            build_libraries(libraries, [device_capability(torch.device("cuda", 0))])
        began = time.monotonic()
        jobs = {name: pool.submit(run_row, folder, name, columns, options, began) for name, folder in folders.items()}
        rows = {family: job.result() for family, job in jobs.items()}
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"\nMedian logprob error as a multiple of that of transformers in bfloat16, on {hardware}:\n")
    print(table(rows, columns))
    return 0 if all(cell.good for cells in rows.values() for cell in cells) else 1


if __name__ == "__main__":
    sys.exit(main())
