"""Checks values by the rules of their fields, whether they come as Python objects or as a command line's text."""

import difflib
import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from aserve.errors import StartError
from aserve.settings.foreign import IGNORED_SWITCHES, IGNORED_VALUES, REFUSED
from aserve.settings.option import Option
from aserve.settings.server import SECRETS, Settings

logger = logging.getLogger(__name__)

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a non-empty string",
    Mapping: "a JSON object",
}
# Other servers' choices that only tune their speed. The default takes their place.
_IGNORED_CHOICES = {
    "attention_backend": ("fa3", "fa4", "flashmla", "cutlass_mla", "trtllm_mha", "trtllm_mla", "torch_native"),
    "load_format": ("fastsafetensors", "runai_streamer"),
}


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type  # Of the value, or of each item if there are `many`.
    many: bool
    default: Any
    option: Option

    def check(self, value: object) -> Any:
        if not self.many:
            return self._check_one(value)
        items = value if isinstance(value, list | tuple) else [value]
        parts = [part for item in items for part in (_split_list(item) if isinstance(item, str) else [item])]
        return tuple(map(self._check_one, parts))

    def _check_one(self, given: object) -> Any:
        value, rules = _convert(given, self.kind), self.option
        if value is None:
            raise self._refusal(_KINDS[self.kind], given)
        if rules.choices:
            for choice in rules.choices:
                if str(choice).lower() == str(value).lower():
                    return choice
            raise self._refusal(f"one of {', '.join(map(str, rules.choices))}", given)
        if rules.minimum is not None and value < rules.minimum:
            raise self._refusal(f"at least {rules.minimum}", given)
        if rules.maximum is not None and value > rules.maximum:
            raise self._refusal(f"at most {rules.maximum}", given)
        return value

    def _refusal(self, expected: str, given: object) -> StartError:
        return StartError(f"{flag(self.name)} must be {expected}{'' if self.name in SECRETS else f', not {given!r}'}.")


def _split_list(text: str) -> list[str]:
    """Separated by commas, or written as a JSON list."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    return [part.strip() for part in text.split(",")]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def all_settings() -> list[Setting]:
    hints, found = get_type_hints(Settings), []
    for field in fields(Settings):
        kind = hints[field.name]
        if isinstance(kind, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        many = get_origin(kind) is tuple
        kind = get_args(kind)[0] if many else get_origin(kind) or kind
        found.append(Setting(field.name, kind, many, field.default, field.metadata["option"]))
    return found


def settings_by_spelling() -> dict[str, Setting]:
    return {name: setting for setting in all_settings() for name in (setting.name, *setting.option.aliases)}


def make_settings(*layers: Mapping[str, object]) -> Settings:
    """Settings from mappings of snake_case names. Later ones override earlier ones, and None means unset."""
    known = settings_by_spelling()
    values: dict[str, Any] = {}
    foreign: dict[str, object] = {}
    ignored: list[str] = []
    for layer in layers:
        checked: dict[str, Any] = {}
        for name, given in layer.items():
            if name not in known:
                foreign[name] = given
            elif given in _IGNORED_CHOICES.get(name, ()):
                ignored.append(f"{flag(name)} {given}")
            elif given is not None:
                setting = known[name]
                value = setting.check(given)
                if checked.setdefault(setting.name, value) != value:
                    raise StartError(f"{flag(setting.name)} is given twice, with different values.")
        values |= checked
    ignored += _check_foreign(foreign, list(known))
    if ignored:
        logger.warning("Accepted, but without effect in aserve: %s.", ", ".join(ignored))
    for setting in known.values():
        if setting.default is MISSING and setting.name not in values:
            raise StartError(f"{flag(setting.name)} is required.")
    return Settings(**values)


def _check_foreign(values: Mapping[str, object], known: list[str]) -> list[str]:
    """The flags that are ignored. Any other stops the start."""
    ignored = []
    for name, value in values.items():
        if name in IGNORED_SWITCHES or name in IGNORED_VALUES:
            ignored.append(flag(name))
        elif name not in REFUSED:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            raise StartError(f"{flag(name)} is not a setting" + (f"; did you mean {flag(close[0])}?" if close else "."))
        elif str(value).lower() not in ("none", "false", *REFUSED[name].harmless):
            raise StartError(f"{flag(name)} is refused, because aserve does not support {REFUSED[name].feature}.")
    return ignored


def _convert(value: Any, kind: type) -> Any:
    """The value as a `kind`, or None if it is none."""
    if kind is bool:
        return _TRUTHS.get(str(value).strip().lower())
    if kind is Mapping:
        with suppress(ValueError):
            value = json.loads(value) if isinstance(value, str) else value
        return dict(value) if isinstance(value, Mapping) and all(isinstance(key, str) for key in value) else None
    if kind is str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        return text if isinstance(text, str) and text else None
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    try:
        number = kind(value)
        return number if math.isfinite(number) and (isinstance(value, str) or number == value) else None
    except (ValueError, OverflowError):
        return None
