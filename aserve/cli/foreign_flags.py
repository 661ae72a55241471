"""Takes out of a command line what argparse is not told about: other servers' flags, and vLLM's ways to write one."""

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from aserve.errors import StartError
from aserve.settings.foreign import NAMED, find_foreign
from aserve.settings.option import flag
from aserve.settings.translations import TRANSLATIONS

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^\s=.]+)*)(?:=(.*))?", re.DOTALL)  # As in -cc.mode=3.
_SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-asc": "api_server_count",
    "-O": "optimization_level",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
}


def split_foreign(args: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], dict[str, Any]]:
    """The words for argparse, and the other flags by name: True, the words that followed, or a dotted flag's object."""
    own: list[str] = []
    foreign: dict[str, Any] = {}
    words = deque(args)
    while words and words[0] != "--":
        word = words.popleft()
        match = _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word))
        if match is None or not (match[1].startswith("--") or (match[1] in _SHORT and match[1] not in own_flags)):
            own.append(word)
            continue
        spelling, keys, value = match.groups()
        name, is_own = _resolve(_SHORT.get(spelling) or spelling[2:].replace("-", "_"), own_flags)
        if is_own and not keys:
            own.append(flag(name) if value is None else f"{flag(name)}={value}")
            continue
        values = [] if value is None else [value]
        while value is None and (keys or _takes_values(name)) and words and not _is_flag(words[0]):
            values.append(words.popleft())
        if keys:
            own += values[1:]
            _set_key(foreign, [name, *keys[1:].split(".")], values[:1])
        elif isinstance(foreign.get(name), dict):
            raise _mixed_forms(name)
        else:
            foreign[name] = values or True
    if mixed := [name for name in foreign if any(word.partition("=")[0] == flag(name) for word in own)]:
        raise _mixed_forms(mixed[0])
    return [*own, *words], foreign


def _resolve(name: str, own_flags: Collection[str]) -> tuple[str, bool]:
    """The name, and whether it is ours. A prefix of our flags outranks one of the others', which are far more."""
    if flag(name) in own_flags or name in TRANSLATIONS or name in NAMED:
        return name, flag(name) in own_flags
    if any(own.startswith(flag(name)) for own in own_flags):
        return name, True
    longer = [other for other in (*TRANSLATIONS, *NAMED) if other.startswith(name)]
    return longer[0] if len(longer) == 1 else name, False


def _takes_values(name: str) -> bool:
    """So does an unknown flag, whose value may be a secret that no message should show."""
    if name in TRANSLATIONS:
        return TRANSLATIONS[name].kind is not bool
    foreign = find_foreign(name)
    return not name.startswith("no_") and (foreign is None or foreign.takes_values)


def _is_flag(word: str) -> bool:
    return word == "--" or _FLAG.fullmatch(word) is not None


def _set_key(tree: dict[str, Any], keys: list[str], values: list[str]) -> None:
    if not values:
        raise StartError(f"{flag(keys[0])}.{'.'.join(keys[1:])} needs a value.")
    for key in keys[:-1]:
        if not isinstance(tree := tree.setdefault(key, {}), dict):
            raise _mixed_forms(keys[0])
    if keys[-1].endswith("+"):
        tree.setdefault(keys[-1][:-1], []).extend(map(_json_or_text, values[0].split(",")))
    else:
        tree[keys[-1]] = _json_or_text(values[0])


def _mixed_forms(name: str) -> StartError:
    return StartError(f"{flag(name)} is given both whole and by its keys; use one form.")


def _json_or_text(word: str) -> Any:
    with suppress(ValueError):
        return json.loads(word)
    return word
