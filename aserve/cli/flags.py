"""Turns the settings into flags, and a command line back into settings."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING
from typing import Any, NoReturn

from aserve import __version__
from aserve.errors import StartError
from aserve.settings import Settings, make_settings
from aserve.settings.files import read_config
from aserve.settings.foreign import IGNORED_SWITCHES, IGNORED_VALUES, REFUSED
from aserve.settings.values import Setting, all_settings, flag, settings_by_spelling

_PREFIX = "setting:"  # Keeps settings apart from a command's own arguments.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message[0].upper()}{message[1:]}; see {self.prog} --help.")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """A prefix that matches several spellings of one setting is not ambiguous."""
        return list({match[0]: match for match in super()._get_option_tuples(option_string)}.values())


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=command,
        usage="%(prog)s [MODEL] [flags]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--version", action="version", version=f"aserve {__version__}")
    parser.add_argument("--config", metavar="FILE", help="YAML file of settings; flags override it.")

    def add(names: Sequence[str], **details: Any) -> None:
        parser.add_argument(*map(flag, names), dest=_PREFIX + names[0], default=argparse.SUPPRESS, **details)

    for setting in all_settings():
        add([setting.name, *setting.option.aliases], help=_help(setting), **_shape(setting))
    for name in (IGNORED_SWITCHES | IGNORED_VALUES | REFUSED.keys()) - settings_by_spelling().keys():
        if name in IGNORED_SWITCHES:
            add([name], help=argparse.SUPPRESS, action="store_true")
        elif name in REFUSED and not REFUSED[name].harmless:
            add([name], help=argparse.SUPPRESS, nargs="*")
        else:
            add([name], help=argparse.SUPPRESS, nargs="+" if name == "cuda_graph_bs" else None)
    return parser


def parse(parser: argparse.ArgumentParser, args: Sequence[str]) -> tuple[Settings, argparse.Namespace]:
    arguments, unknown = parser.parse_known_args([_with_dashes(arg) for arg in args])
    given = {name.removeprefix(_PREFIX): value for name, value in vars(arguments).items() if name.startswith(_PREFIX)}
    # `make_settings` refuses the flag and suggests one. Its value may be secret, so is left out.
    for arg in unknown:
        if not arg.startswith("--"):
            parser.error(f"{arg!r} belongs to no flag")
        make_settings({arg.partition("=")[0][2:].replace("-", "_"): True})
    if arguments.model is not None and given.setdefault("model", arguments.model) != arguments.model:
        parser.error(f"{arguments.model!r} belongs to no flag")
    return make_settings(read_config(arguments.config) if arguments.config else {}, given), arguments


def _with_dashes(arg: str) -> str:
    name, equals, value = arg.partition("=")
    return name.replace("_", "-") + equals + value if arg.startswith("--") else arg


def _shape(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": argparse.BooleanOptionalAction if setting.default else "store_true"}
    return {"metavar": {int: "N", float: "X"}.get(setting.kind, "TEXT"), "nargs": "+" if setting.many else None}


def _help(setting: Setting) -> str:
    text = setting.option.help
    if setting.option.choices:
        text += f" One of {', '.join(map(str, setting.option.choices))}."
    if setting.kind is not bool and setting.default not in (None, MISSING, ()):
        text += f" Default: {setting.default}."
    return text.replace("%", "%%")
