"""Measure aserve through HTTP on the workloads that its peers were measured on, with dummy weights."""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import aiohttp

from bench.load import measure
from bench.peers import Row, headline, peer_rows, speedup
from bench.server import BenchError, Server, ask_gpu, connect, describe_cpu, is_healthy, launch, parse_arguments
from bench.shapes import SHAPES, model_folder
from bench.workloads import EXTRA, STANDARD, Workload, workloads


class Yardstick:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.failures = 0
        self._workloads = {name: workload.shrunk(args.shrink) for name, workload in workloads(args.seed).items()}
        self._hardware = ask_gpu("name") or describe_cpu()
        self._rows: dict[tuple[str, str], Row] = {}

    async def launch_and_drive(self, model: str, folder: Path) -> None:
        flags = ["--model", str(folder), "--load-format", "dummy", *self.args.server_flags]
        try:
            async with launch(flags, self.args.server_log, self.args.start_timeout) as server:
                async with connect(server.port) as session, session.get("/server_info") as reply:
                    pool = (await reply.json()).get("max_total_num_tokens") if reply.ok else None
                workload = "cold-start" if self.args.cold else "start"
                self._record(model, workload, {"seconds": round(server.start_seconds, 1), "pool_tokens": pool})
                await self.drive(model, server.port, server)
        except (BenchError, aiohttp.ClientError) as error:
            self._fail(model, "start", str(error))

    async def drive(self, model: str, port: int, server: Server | None = None) -> None:
        names = self.args.only or [name for name in STANDARD if peer_rows(model, name)] or STANDARD[:3]
        if names == ["start"]:
            return
        async with connect(port) as session:
            for name in ["warmup", *(name for name in names if name != "start")]:
                workload = self._workloads[name]
                try:
                    async with asyncio.timeout(self.args.timeout):
                        if "response_format" in workload.options:  # The first grammar prepares the vocabulary.
                            await measure(session, Workload(1, [([1000], 4)], workload.options))
                        figures = await measure(session, workload)
                except (BenchError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                    hung = isinstance(error, TimeoutError)
                    await asyncio.sleep(0.2)  # Lets a dying server write its reason.
                    cause = f"no end after {self.args.timeout:g} s" if hung else f"{type(error).__name__}: {error}"
                    self._fail(model, name, f"{cause}\n{server.log_tail()}" if server else cause)
                    if hung or not await is_healthy(session):
                        return
                else:
                    if name != "warmup":
                        self._record(model, name, figures)

    def _record(self, model: str, workload: str, figures: Row) -> None:
        args = self.args
        row = self._rows[model, workload] = {"model": model, "workload": workload, **figures}
        row["hardware"] = self._hardware
        cuts = {"layers": args.layers, "shrink": args.shrink if args.shrink > 1 else None}
        row |= {
            key: value for key, value in {**cuts, "flags": args.server_flags, "commit": args.commit}.items() if value
        }

        value, unit = headline(row)
        peers = [] if any(cuts.values()) else peer_rows(model, workload)
        line = f"{model:24}{workload:13}{value:9,.1f} {unit:6}"
        if peers:
            line += f"{speedup(row, peers[0]):5.2f}x {peers[0]['engine']} ({headline(peers[0])[0]:,.0f})"
        elif base := self._rows.get((model, "streams-256" if workload == "streams" else workload.partition("-")[0])):
            line += f"{speedup(row, base):5.2f}x {base['workload']}" if base is not row else ""
        for key, figure in figures.items():
            if key != "output_tok_s" and (key, unit) != ("seconds", "s"):
                line += f"  {key} {figure}" + (f" ({peers[0][key]:g})" if peers and key in peers[0] else "")
        print(line, flush=True)
        if args.append:
            with args.append.open("a") as file:
                print(json.dumps(row), file=file)

    def _fail(self, model: str, workload: str, cause: str) -> None:
        self.failures += 1
        print(f"{model:24}{workload:13}FAILED: {cause}", flush=True)


def _names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return names


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, known = parser.add_argument, ("start", *STANDARD, *EXTRA)
    add("--models", required=True, type=_names_among(SHAPES), help=f"comma-separated, of: {', '.join(SHAPES)}")
    add("--only", type=_names_among(known), help=f"of: {', '.join(known)} (default: those the peers were measured on)")
    add("--append", type=Path, metavar="FILE", help="JSON Lines file that receives the figures")
    add("--commit", help="the commit that is measured, to record with the figures")
    add("--port", type=int, help="drive the server that runs on this loopback port, instead of launching one")
    add("--seed", type=int, default=0, help="change it to repeat a run on a warm prefix cache")
    add("--cold", action="store_true", help="you emptied the kernel caches: record the start as cold-start")
    add("--layers", type=int, help="cut the models to this many layers")
    add("--shrink", type=int, default=1, metavar="N", help="divide the number and lengths of the requests by N")
    add("--timeout", type=float, default=90, help="seconds for each workload (default: %(default)s)")
    add("--start-timeout", type=float, default=240, help="seconds for each launch (default: %(default)s)")
    args = parse_arguments(parser)
    if args.port and (len(args.models) > 1 or args.server_flags):
        parser.error("with --port, name the one model that the server runs, and no server flags")

    if args.port:
        yardstick = Yardstick(args)
        asyncio.run(yardstick.drive(args.models[0], args.port))
    else:
        with ProcessPoolExecutor(len(args.models)) as pool:  # All before the first launch, to disturb no figure.
            folders = pool.map(partial(model_folder, layers=args.layers), args.models)
            yardstick = Yardstick(args)
        for model, folder in zip(args.models, folders, strict=True):
            asyncio.run(yardstick.launch_and_drive(model, folder))
    return 1 if yardstick.failures else 0


if __name__ == "__main__":
    sys.exit(main())
