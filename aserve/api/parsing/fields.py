"""Reads a request's JSON, and refuses a wrong value by its name."""

import json
import re
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from aserve.api.budgets import MAX_CONTAINERS
from aserve.errors import RequestError

_FLOAT32_MAX = 3.4e38
_KEYWORD_FIELDS = frozenset({"type", "role", "mode", "status", "tool_choice", "effort", "reasoning_effort"})
_NUMBER = re.compile(r"-?[0-9]{1,32}(\.[0-9]{1,32})?([eE][-+]?[0-9]{1,3})?")


def parse_body(body: bytes) -> "Fields":
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise RequestError(f"The body holds more than the limit of {MAX_CONTAINERS} opening brackets and braces.")
    try:
        encoding = json.detect_encoding(body)
        values = orjson.loads(body if encoding == "utf-8" else body.decode(encoding))
    except ValueError as error:  # orjson also refuses NaN, infinity and lone surrogates.
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    return Fields(values)


def invalid(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def pack_ids(name: str, ids: Any, vocab_size: int) -> Sequence[int]:
    """A list of token ids, checked, as the array that the engine takes. A valid list is never walked in Python."""
    if not isinstance(ids, list):
        raise invalid(name, "a list of token ids", ids)
    try:
        packed = np.frombuffer(array("I", ids), np.uintc)  # Python packs unsigned numbers three times as fast.
        if not ids:
            return array("i")
        has_bool = packed.min() <= 1 and bool in set(map(type, ids))  # False and True would pass for 0 and 1.
        if packed.max() < vocab_size and not has_bool:
            return array("i", packed.tobytes())
    except (TypeError, OverflowError):
        pass
    wrong = next(token for token in ids if type(token) is not int or not 0 <= token < vocab_size)
    raise invalid(f"Each token id in {name}", f"an integer from 0 to {vocab_size - 1}", wrong)


def as_list(given: Any) -> object:
    """Arrays, tensors, a data frame's columns and generators become lists. A dict or a whole frame does not."""
    if hasattr(given, "tolist"):
        return given.tolist()
    if isinstance(given, str | bytes) or hasattr(given, "keys") or not isinstance(given, Iterable):
        return given
    return list(given)


def to_json(name: str, value: object) -> str:
    try:
        return orjson.dumps(value).decode()
    except TypeError as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}.") from None


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


class Fields:
    """A JSON object. A null field counts as absent, and the letter case of names and keywords does not matter."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path or "The body", "a JSON object", values)
        self.values: dict[str, Any] = values
        self._prefix = f"{path}." if path else ""
        self._read: set[str] = set()
        # Names such as Max_Tokens or maxTokens. One is renamed only when it is asked for, as the rest may be data.
        self._respelled = {_folded(key): key for key in values if type(key) is str and key != key.lower()}
        if self._respelled:
            self.values = dict(values)

    def path(self, name: str) -> str:
        return f"{self._prefix}{name}"  # Python callers key logit_bias by integers.

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        if self._respelled and name not in self.values and (key := self._respelled.pop(_folded(name), None)):
            self.values = {name if other == key else other: value for other, value in self.values.items()}
        value = self.values.get(name)
        if value is None:
            return default
        return value.lower() if name in _KEYWORD_FIELDS and isinstance(value, str) else value

    def resolve_alias(self, *names: str) -> str:
        """Of a field's names, the first that the request uses; or the first of all if it uses none."""
        self._read.update(names)
        return next((name for name in names if self.get(name) is not None), names[0])

    def require(self, *names: str) -> None:
        for name in names:
            if self.get(name) is None:
                raise RequestError(f"{self.path(name)} is required.")

    def invalid(self, name: str, expected: str) -> RequestError:
        return invalid(self.path(name), expected, self.values.get(name))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def integer(self, name: str, default: Any = None, low: int | None = None, high: int | None = None) -> Any:
        value = self._numeric(name)
        if value is None:
            return default
        is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, int | np.integer)
        if not is_whole or isinstance(value, bool):
            raise self.invalid(name, "an integer")
        if low is not None and value < low:
            raise self.invalid(name, f"at least {low}")
        if high is not None and value > high:
            raise self.invalid(name, f"at most {high}")
        return int(value)

    def number(self, name: str, default: float, low: float = -_FLOAT32_MAX, high: float = _FLOAT32_MAX) -> float:
        value = self._numeric(name)
        if value is None:
            return default
        if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not low <= value <= high:
            raise self.invalid(name, f"a number from {low:g} to {high:g}")
        return float(value)

    def _numeric(self, name: str) -> Any:
        """Other servers take a number in quotes too, and some clients rely on it."""
        value = self.get(name)
        if isinstance(value, str) and _NUMBER.fullmatch(value):
            return int(value) if value.lstrip("-").isdecimal() else float(value)
        return value

    def string(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        if value is not default and not isinstance(value, str):
            raise self.invalid(name, "a string")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.get(name, default)
        if value not in choices:
            raise self.invalid(name, f"one of {', '.join(choices)}")
        return value

    def items(self, name: str, max_count: int | None = None) -> list[Any]:
        value = self.get(name, [])
        if not isinstance(value, list | tuple):
            raise self.invalid(name, "a list")
        if max_count is not None and len(value) > max_count:
            raise RequestError(f"{self.path(name)} has {len(value)} entries, and the limit is {max_count}.")
        return list(value)

    def strings(self, name: str, max_count: int | None = None) -> list[str]:
        """One string, or a list of them."""
        value = self.get(name, [])
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            raise self.invalid(name, "a string or a list of strings")
        return self.items(name, max_count)

    def ids(self, name: str, vocab_size: int, max_count: int | None = None) -> list[int]:
        ids = self.items(name, max_count)
        return ids and list(pack_ids(self.path(name), ids, vocab_size))

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, {}), self.path(name))

    def children(self, name: str, max_count: int | None = None) -> list["Fields"]:
        return [Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(self.items(name, max_count))]

    def refuse(self, features: Mapping[str, str]) -> None:
        """Refuse the fields that ask for a feature which aserve lacks."""
        self._read.update(features)
        for name in features.keys() if self._respelled else features.keys() & self.values.keys():
            value = self.get(name)
            # A list of nulls asks for nothing, but an integer always asks for something: `prompt_logprobs: 0` does.
            if any(item or type(item) is int for item in (value if isinstance(value, list) else [value])):
                raise RequestError(f"{self.path(name)} is refused, because aserve does not support {features[name]}.")

    def refuse_unread(self) -> None:
        for name in self.values.keys() - self._read:
            if self.values[name] is not None:
                raise RequestError(f"{self.path(reprlib.repr(name)[1:-1])} is not a known parameter.")
