"""A setting is a dataclass field that also describes its flag."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    help: str
    aliases: Sequence[str] = ()  # Other snake_case spellings, for flags and keyword arguments alike.
    choices: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    auto: int | None = None  # The number that the word "auto" stands for. It may lie outside the range.


def option(help: str, default: Any = MISSING, **rules: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, **rules)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
