"""Launches aserve on a free loopback port for a measurement, and connects to it."""

import argparse
import asyncio
import os
import platform
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import aiohttp

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class BenchError(Exception):
    """The server did not do what was asked, so there is no figure."""


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]
    log: IO[bytes]
    log_start: int
    start_seconds: float = 0.0

    def log_tail(self, lines: int = 40) -> str:
        end = os.fstat(self.log.fileno()).st_size
        start = max(self.log_start, end - 16384)
        text = os.pread(self.log.fileno(), end - start, start).decode(errors="replace")
        return "\n".join(f"  | {line}" for line in text.splitlines()[-lines:])


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line. Whatever follows `--` becomes `server_flags`."""
    parser.epilog = "Flags after -- go to the server."
    parser.add_argument("--server-log", type=Path, metavar="FILE", help="append the server's output to this file")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:cut], argparse.Namespace(server_flags=words[cut + 1 :]))


def connect(port: int) -> aiohttp.ClientSession:
    """Each request gets a new connection and no time limit: callers bound the whole job."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # Thousands of streams need as many sockets.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=aiohttp.ClientTimeout())


@asynccontextmanager
async def launch(flags: Sequence[str], log_path: Path | None = None, timeout: float = 300) -> AsyncIterator[Server]:
    """Yield a healthy server, and kill it afterwards."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that being stopped still stops the server.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-u", "-m", "aserve", *flags, "--host", "127.0.0.1", "--port", str(port)]
    with log_path.open("a+b") if log_path else tempfile.TemporaryFile() as log:
        async with connect(port) as session:
            log_start, started = log.tell(), time.perf_counter()
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            server = Server(port, process, log, log_start)
            try:
                while not await is_healthy(session):
                    if process.poll() is not None:
                        raise BenchError(f"the server exited with status {process.returncode}\n{server.log_tail()}")
                    if time.perf_counter() - started > timeout:
                        raise BenchError(f"the server was not healthy after {timeout:g} s\n{server.log_tail()}")
                    await asyncio.sleep(0.05)
                server.start_seconds = time.perf_counter() - started
                yield server
            finally:
                process.kill()
                process.wait()


async def is_healthy(session: aiohttp.ClientSession) -> bool:
    try:
        async with asyncio.timeout(5), session.get("/health") as reply:
            return reply.status == 200
    except (aiohttp.ClientError, TimeoutError):
        return False


def ask_gpu(field: str) -> str | None:
    """One of nvidia-smi's fields for the first GPU, if there is one."""
    return next(iter(_nvidia_smi(f"--query-gpu={field}")), None)


def gpu_mebibytes(pid: int) -> int | None:
    """What a process holds. In a container that hides process ids, what the whole GPU does."""
    by_process = dict(line.split(", ") for line in _nvidia_smi("--query-compute-apps=pid,used_memory"))
    used = by_process.get(str(pid)) or ask_gpu("memory.used") or ""
    return int(used) if used.isdigit() else None


def _nvidia_smi(query: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def describe_cpu() -> str:
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
