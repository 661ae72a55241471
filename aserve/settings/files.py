"""Reads the files that flags name."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from aserve.errors import StartError
from aserve.settings.server import SECRETS


def read_text(path: str) -> str:
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        return content.decode(json.detect_encoding(content))  # Windows writes byte-order marks and UTF-16.
    except OSError as error:
        raise StartError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartError(f"{path} is not UTF-8 text; save it as that.") from error


def read_config(path: str) -> dict[str, object]:
    """The settings in a YAML or JSON file, under their snake_case names."""
    text = read_text(path)
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)  # YAML refuses the tabs that JSON allows.
        if isinstance(pairs, tuple):  # Only the outer object is kept as pairs, which show a repeated name.
            plain = json.loads(text)
            pairs = tuple((key, plain[key] if isinstance(value, tuple) else value) for key, value in pairs)
    except ValueError:
        try:
            pairs = _as_text_tree(yaml.compose(text, yaml.SafeLoader)) or ()
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)  # The error's own text quotes the line, which may be a key.
            place = f", at line {mark.line + 1}" if mark else ""
            cause = getattr(error, "problem", None) or "it cannot be parsed"
            raise StartError(f"{path} is not valid YAML{place}: {cause}.") from error
    if not isinstance(pairs, tuple):
        raise StartError(f"{path} must map the names of flags to their values.")
    return _by_name(pairs, path)


def _as_text_tree(node: yaml.Node | None) -> Any:
    """Scalars stay text, as on a command line: YAML would read a key like 0123 as a number."""
    if isinstance(node, yaml.MappingNode):
        return tuple((_as_text_tree(key), _as_setting(value)) for key, value in node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_as_text_tree(item) for item in node.value]
    return None if node is None or node.tag.endswith(":null") else node.value


def _as_setting(node: yaml.Node) -> Any:
    """No rule says which types the values of a mapping have, so YAML's own apply."""
    return yaml.safe_load(yaml.serialize(node)) if isinstance(node, yaml.MappingNode) else _as_text_tree(node)


def _by_name(pairs: Iterable[tuple[object, object]], path: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name in values and values[name] != value:
            raise StartError(f"{path} sets {key} twice, with different values.")
        if name in SECRETS and value is None:  # Other empty settings are unset, but an unset key lets everyone in.
            raise StartError(
                f"{path} leaves {key} empty; give the key, in quotes if it begins with #, or drop the line."
            )
        values[name] = value
    return values
