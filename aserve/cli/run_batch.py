"""`aserve run-batch`: check the files, load the model, and answer the lines that have no result yet."""

import argparse
import asyncio
import contextlib
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

from aserve.errors import AserveError, EngineError, RequestError, StartError
from aserve.process import tune_process
from aserve.settings import Settings

if TYPE_CHECKING:
    from aserve.offline.batch_input import BatchLine
    from aserve.offline.batch_output import BatchOutput

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("the batch")
    for names, meaning in (
        (["-i", "--input-file"], "Requests in OpenAI's batch format, one on each line; - is the standard input."),
        (["-o", "--output-file"], "Their results; - is the standard output. A file that holds some is resumed."),
    ):
        files.add_argument(*names, required=True, type=os.path.expanduser, metavar="FILE", help=meaning)


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    from aserve.offline.batch_input import open_input, read_lines
    from aserve.offline.batch_output import BatchOutput

    input_path, output_path = arguments.input_file, arguments.output_file
    with open_input(input_path) as file:
        total = _count(read_lines(file, settings), input_path)
        with BatchOutput(output_path) as output:
            output.resume(read_lines(file, settings))
            if output.written:
                logger.info("%s already holds %d of the %d results.", output_path, output.written, total)
            if output.written < total:
                lines = itertools.islice(read_lines(file, settings), output.written, total)
                asyncio.run(_answer(settings, lines, total, output))
    if output.written < total:
        raise AserveError(f"{input_path} became shorter during the run: {output.written} of {total} lines were left.")
    level = logging.WARNING if output.failed else logging.INFO
    logger.log(level, "The batch is complete: %d succeeded, %d failed.", total - output.failed, output.failed)
    return 0


def _count(lines: Iterable["BatchLine"], path: str) -> int:
    """The number of lines. A file without one good line is of another kind, and not worth loading a model for."""
    total = bad = 0
    first_fault = ""
    for line in lines:
        total += 1
        if isinstance(line.request, RequestError):
            bad += 1
            first_fault = first_fault or f"line {line.number}: {line.request}"
    if bad and bad == total:
        raise StartError(f"{path} holds no request in OpenAI's batch format; {first_fault}")
    if bad:
        logger.warning("%d of the %d lines will fail. The first is %s", bad, total, first_fault)
    return total


async def _answer(settings: Settings, lines: Iterable["BatchLine"], total: int, output: "BatchOutput") -> None:
    from aserve.actors.service import Service
    from aserve.offline.batch import answer_lines

    def leave(cause: str, status: int) -> NoReturn:
        """Nothing needs saving, and a normal exit would wait for a download, a compiler or a frozen device."""
        advice = "; the same command resumes" if output.is_resumable else ""
        line_break = "\n" if sys.stderr.isatty() else ""  # Ends the progress bar's line.
        try:
            print(
                f"{line_break}aserve: {cause} {output.written} of {total} results are written{advice}.", file=sys.stderr
            )
            sys.stderr.flush()
        finally:
            os._exit(status)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, leave, f"Stopped by {number.name}.", 128 + number)
    service = Service(settings)
    await service.start()
    try:
        tune_process()
        with _progress(output.written, total) as on_answer:
            await answer_lines(service, lines, output, on_answer)
    except EngineError as error:
        leave(f"{str(error).rstrip('.')}.", 1)
    finally:
        await service.close()


@contextlib.contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], object]]:
    """Gives the function that counts one more line: on a bar in a terminal, and otherwise in the log."""
    if sys.stderr.isatty():
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        with logging_redirect_tqdm(), tqdm(initial=done, total=total, unit="request", smoothing=0.05) as bar:
            yield bar.update
        return
    last_log_time = time.monotonic()

    def count() -> None:
        nonlocal done, last_log_time
        done += 1
        if time.monotonic() - last_log_time >= _LOG_SECONDS:
            last_log_time = time.monotonic()
            logger.info("%d of %d requests are answered.", done, total)

    yield count
