"""Reads one value as a type, whether it comes as a Python object or as a command line's text."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a non-empty string",
    Mapping: "a JSON object",
}
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)([kmgtKMGT])(i?)\s*")


def convert(value: Any, kind: type) -> Any:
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
    if kind is int and isinstance(value, str) and (size := _SIZE.fullmatch(value)):
        count, prefix, binary = size.groups()
        return int(Decimal(count) * (1024 if binary or prefix == "K" else 1000) ** (1 + "kmgt".index(prefix.lower())))
    try:
        number = kind(value)
        return number if math.isfinite(number) and (isinstance(value, str) or number == value) else None
    except (ValueError, OverflowError):
        return None


def vllm_size(value: object) -> object:
    """To vLLM every capital suffix is a power of 1024, whereas SGLang's 1M is a million."""
    return re.sub(r"(?<=\d[MGT])$", "i", value) if isinstance(value, str) else value
