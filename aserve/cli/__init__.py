"""The `aserve` command."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from aserve.cli.environment import prepare_process
from aserve.cli.flags import make_parser, parse
from aserve.errors import AserveError, StartError


class Command(NamedTuple):
    """A module with `run(settings, arguments) -> exit status` and, for flags of its own, `add_arguments(parser)`.

    It is imported for `--help` too, so it imports torch only inside `run`.
    """

    module: str
    summary: str


# A name may have several words. Every command takes all the settings.
COMMANDS = {
    "serve": Command("aserve.cli.serve", "Serve a model over HTTP. This is the default command."),
    "check": Command("aserve.cli.check", "Refuse what a start would, or print its plan and its memory budget."),
    "bench latency": Command("aserve.cli.latency", "Time the prefill and the decoding of one batch."),
    "run-batch": Command("aserve.cli.run_batch", "Answer a file of requests in OpenAI's batch format."),
    "build-kernels": Command("aserve.cli.build_kernels", "Build the FlashInfer kernels that a model can use."),
}
# What people bring from other servers, and would otherwise be taken for the name of a model.
_OTHER_COMMANDS = {
    **dict.fromkeys(("chat", "complete", "generate"), "start a server, and open its address in a browser"),
    **dict.fromkeys(("run", "start", "launch", "server"), "use `aserve serve MODEL`"),
    **dict.fromkeys(("pull", "download"), "`aserve serve MODEL` downloads the model"),
    **dict.fromkeys(("help", "list", "collect-env", "preload", "snapshot"), "see `aserve --help`"),
    "bench": "use `aserve bench latency MODEL`",
    "version": "use `aserve --version`",
    "download-kernels": "use `aserve build-kernels MODEL`",
}


def main(argv: Sequence[str] | None = None) -> int:
    prepare_process()
    try:
        return _run(*_split_command(list(sys.argv[1:] if argv is None else argv)))
    except AserveError as error:
        print(f"aserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(name: str, args: list[str]) -> int:
    module = import_module(COMMANDS[name].module)
    listing = "".join(f"\n  aserve {other:<16}{command.summary}" for other, command in COMMANDS.items())
    parser = make_parser(f"aserve {name}", f"{COMMANDS[name].summary}\n\ncommands:{listing}")
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    settings, arguments = parse(parser, args)
    logging.getLogger("aserve").setLevel(settings.log_level.upper())
    if settings.log_requests:
        from aserve.observability.request_log import configure_request_log  # --help can do without its imports.

        configure_request_log(settings)
    return module.run(settings, arguments)


def _split_command(args: list[str]) -> tuple[str, list[str]]:
    for name in COMMANDS:
        parts = name.split()
        if args[: len(parts)] == parts:
            return name, args[len(parts) :]
    if args and args[0] in _OTHER_COMMANDS and not os.path.exists(f"{args[0]}/config.json"):
        raise StartError(f"There is no command {args[0]!r}; {_OTHER_COMMANDS[args[0]]}.")
    return "serve", args
