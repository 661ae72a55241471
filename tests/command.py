"""Python, and so the aserve command, as a child process."""

import asyncio
import contextlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextlib.asynccontextmanager
async def process(*arguments, env=None):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    child = await asyncio.create_subprocess_exec(sys.executable, *map(str, arguments), cwd=ROOT, env=env, **pipes)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()


async def address_of(child):
    log = (await child.stdout.readuntil(b"The server is fired up and ready to roll!")).decode()
    return re.search(r"http://[\d.:]+", log)[0]
