"""Turns the settings into flags, and a command line back into settings."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import MISSING
from typing import Any, NoReturn

from aserve import __version__
from aserve.cli.foreign_flags import split_foreign
from aserve.errors import StartError
from aserve.settings import Settings, make_settings
from aserve.settings.files import read_config
from aserve.settings.option import flag
from aserve.settings.values import Setting, all_settings

_PREFIX = "setting:"  # Keeps settings apart from a command's own arguments.
# Each heading of --help, by the first setting under it. The others follow in the order of their fields.
_HEADINGS = {
    "model": "model",
    "mem_fraction_static": "memory and scheduling",
    "attention_backend": "kernels",
    "speculative_algorithm": "speculation",
    "enable_lora": "LoRA",
    "tp_size": "several GPUs",
    "served_model_name": "text and replies",
    "max_images_per_prompt": "images",
    "host": "server",
    "log_level": "logs",
}
_EPILOG = "The flags of SGLang and vLLM are honoured, accepted with a notice, or refused with aserve's equivalent."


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
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--version", action="version", version=f"aserve {__version__}")
    parser.add_argument("--config", metavar="FILE", help="YAML file of settings; flags override it.")
    for setting in all_settings():
        if setting.name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[setting.name])
        names = map(flag, [setting.name, *setting.option.aliases])
        dest = _PREFIX + setting.name
        group.add_argument(*names, dest=dest, default=argparse.SUPPRESS, help=_help(setting), **_shape(setting))
    return parser


def parse(parser: argparse.ArgumentParser, args: Sequence[str]) -> tuple[Settings, argparse.Namespace]:
    own, given = split_foreign(args, parser._option_string_actions.keys())
    arguments, strays = parser.parse_known_args(own)
    given |= {name.removeprefix(_PREFIX): value for name, value in vars(arguments).items() if name.startswith(_PREFIX)}
    if arguments.model is not None and given.setdefault("model", arguments.model) != arguments.model:
        strays.append(arguments.model)
    if strays:
        parser.error(f"{strays[0]!r} belongs to no flag")
    config = read_config(arguments.config) if arguments.config else {}
    if "model" not in given:
        _take_model_from_a_list(given, args, is_required=not (config.get("model") or config.get("model_path")))
    given = {name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in given.items()}
    return make_settings(config, given), arguments


def _take_model_from_a_list(given: dict[str, Any], args: Sequence[str], is_required: bool) -> None:
    """In `--api-key KEY MODEL`, a flag that takes several words has swallowed the model."""
    many = {setting.name for setting in all_settings() if setting.many}
    lists = [value for name, value in given.items() if isinstance(value, list) and len(value) > 1 and name not in many]
    lists.sort(key=lambda words: words[-1] == args[-1])  # The end of the line is the likeliest place.
    likely = [words for words in lists if os.path.isdir(words[-1]) or re.fullmatch(r"[\w.-]+/[\w.-]+", words[-1])]
    if candidates := likely or (lists if is_required else []):
        given["model"] = candidates[-1].pop()


def _shape(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": argparse.BooleanOptionalAction if setting.default else "store_true"}
    metavar = {int: "N", float: "X", str: "TEXT"}.get(setting.kind, "JSON")
    action = "extend" if setting.name == "lora_paths" else "store"  # Launch lines repeat it, once for each adapter.
    return {"metavar": metavar, "nargs": "+" if setting.many or setting.several else None, "action": action}


def _help(setting: Setting) -> str:
    text = setting.option.help
    if setting.option.choices:
        text += f" One of {', '.join(map(str, setting.option.choices))}."
    if setting.kind is not bool and setting.default not in (None, MISSING, ()):
        text += f" Default: {setting.default}."
    return text.replace("%", "%%")
