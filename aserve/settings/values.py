"""Checks values by the rules of their fields, whether they come as Python objects or as a command line's text."""

import difflib
import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from aserve.errors import StartError
from aserve.settings.convert import KINDS, convert, vllm_size
from aserve.settings.foreign import NAMED, find_foreign
from aserve.settings.lora import adapters_as_text
from aserve.settings.option import Option, flag
from aserve.settings.server import SECRETS, Settings
from aserve.settings.translations import TRANSLATIONS, Given, Meaning, translate, translate_choice

logger = logging.getLogger(__name__)

_VLLM_SIZES = ("kv_cache_memory_bytes",)
_OVERRIDDEN = "Overridden by aserve's own flag for the same setting"


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type  # Of the value, or of each item if there are `many`.
    many: bool
    default: Any
    option: Option
    several: bool = False  # It takes one value, or a list that becomes a tuple. Unlike with `many`, no text is split.

    def check(self, value: object) -> Any:
        if self.several and isinstance(value, list | tuple) and value:
            values = tuple(dict.fromkeys(map(self._check_one, value)))
            return values if len(values) > 1 else values[0]
        if not self.many:
            return self._check_one(value)
        items = value if isinstance(value, list | tuple) else [value]
        parts = [part for item in items for part in (_split_list(item) if isinstance(item, str) else [item])]
        return tuple(map(self._check_one, parts))

    def _check_one(self, given: object) -> Any:
        value, rules = convert(given, self.kind), self.option
        if rules.auto is not None and (value == rules.auto or str(given).lower() == "auto"):
            return rules.auto
        if value is None:
            raise self._refusal(KINDS[self.kind], given)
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


def all_settings() -> list[Setting]:
    hints, found = get_type_hints(Settings), []
    for field in fields(Settings):
        hint = hints[field.name]
        kind, *others = (
            [one for one in get_args(hint) if one is not NoneType] if isinstance(hint, UnionType) else [hint]
        )
        many = get_origin(kind) is tuple
        kind = get_args(kind)[0] if many else get_origin(kind) or kind
        found.append(Setting(field.name, kind, many, field.default, field.metadata["option"], bool(others)))
    return found


def settings_by_spelling() -> dict[str, Setting]:
    return {name: setting for setting in all_settings() for name in (setting.name, *setting.option.aliases)}


def make_settings(*layers: Mapping[str, object]) -> Settings:
    """Settings from mappings of snake_case names. Later ones override earlier ones, and None means unset."""
    known = settings_by_spelling()
    layers = tuple(dict(_without_negations(layer, known)) for layer in layers)
    given = {name: value for layer in layers for name, value in layer.items() if value is not None}
    values: dict[str, Any] = {}
    notices: dict[str, list[str]] = {}
    for layer in layers:
        own: dict[str, Any] = {}
        translated: dict[str, Any] = {}
        # Our own flags come first, since they outrank the other servers' spellings.
        for name in sorted(layer, key=lambda name: name not in known):
            meaning = _meaning(name, layer[name], given, known)
            if meaning.notice:
                notices.setdefault(meaning.notice, []).append(flag(name) + meaning.subject)
            for target, raw in meaning.settings.items():
                if raw is None:
                    continue
                setting = known[target]
                value = setting.check(raw)
                if name not in known and own.get(setting.name, value) != value:
                    notices.setdefault(_OVERRIDDEN, []).append(flag(name))
                elif (own if name in known else translated).setdefault(setting.name, value) != value:
                    raise StartError(f"{flag(setting.name)} is given twice, with different values.")
        values |= translated | own
    for setting in known.values():
        if setting.default is MISSING and setting.name not in values:
            raise StartError(f"{flag(setting.name)} is required.")
    settings = Settings(**values)
    if notices:
        sentences = (f"{notice}: {', '.join(dict.fromkeys(flags))}." for notice, flags in notices.items())
        logger.warning("%s", " ".join(sentences))
    return settings


def _without_negations(layer: Mapping[str, object], known: Mapping[str, Setting]) -> Iterable[tuple[str, object]]:
    """vLLM has a --no-X for each switch, in its configuration files too."""
    for name, value in layer.items():
        positive = name.removeprefix("no_")
        if name in known or name == positive:
            yield name, value
        elif positive in known and known[positive].kind is not bool:
            raise _unknown(name, known)
        elif positive in layer:
            raise StartError(f"{flag(name)} contradicts {flag(positive)}; drop one of them.")
        elif value is not None:
            if (truth := convert(value, bool)) is None:
                raise StartError(f"{flag(name)} must be {KINDS[bool]}.")
            yield positive, not truth


def _meaning(name: str, value: object, given: Given, known: Mapping[str, Setting]) -> Meaning:
    """Raises StartError for a flag that is unknown or refused. Its value may be secret, so no message shows it."""
    if name in known and known[name].name == "lora_paths":
        return Meaning({name: adapters_as_text(value)})
    if name in known:
        return translate_choice(name, value) or Meaning({name: vllm_size(value) if name in _VLLM_SIZES else value})
    if name in TRANSLATIONS:
        return Meaning() if value is None else translate(name, value, given)
    if (foreign := find_foreign(name)) is None:
        raise _unknown(name, known)
    words = value if isinstance(value, list) else [value]
    if foreign.unsupported and any(str(word).lower() not in ("none", "false", *foreign.harmless) for word in words):
        raise StartError(f"{flag(name)} is refused, because aserve does not support {foreign.unsupported}.")
    return Meaning({}, foreign.notice)


def _unknown(name: str, known: Iterable[str]) -> StartError:
    close = difflib.get_close_matches(name, [*known, *TRANSLATIONS, *NAMED], n=1, cutoff=0.8)
    return StartError(f"{flag(name)} is not a setting" + (f"; did you mean {flag(close[0])}?" if close else "."))
