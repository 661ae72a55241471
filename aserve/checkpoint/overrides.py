"""Applies --hf-overrides to the entries of a config.json."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from aserve.errors import StartError

_ROPE_SPELLINGS = ("rope_parameters", "rope_scaling")
_BESIDE_ROPE_SCALING = ("rope_theta", "partial_rotary_factor")
_ALWAYS_READ = (*_ROPE_SPELLINGS, *_BESIDE_ROPE_SCALING, "quantization_config", "torch_dtype", "head_dim")


def apply_overrides(stored: dict[str, Any], overrides: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """`stored` is the text model's config, so an override may name an entry with or without `text_config`."""
    text = overrides.get("text_config") or {}
    if not isinstance(text, Mapping):
        raise StartError(f"--hf-overrides has text_config {text!r}, but it must be a JSON object.")
    changes = {
        name: value for name, value in {**overrides, **text}.items() if name not in ("text_config", "model_type")
    }
    names = [*stored, *known, *_ALWAYS_READ]
    for name in changes.keys() - set(names):
        close = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
        raise StartError(
            f"--hf-overrides sets {name}, which the text model of a {stored['model_type']} does not read"
            + (f"; did you mean {close[0]}?" if close else "; drop it.")
        )
    rope = {name: changes.pop(name) for name in (*_ROPE_SPELLINGS, *_BESIDE_ROPE_SCALING) if name in changes}
    return _with_rope(stored, rope) | changes if rope else stored | changes


def _with_rope(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """An override in one spelling beats what is stored in another. A new scaling keeps the stored theta."""
    old, new = _rope_of(stored), _rope_of(changes)
    rest = {name: value for name, value in stored.items() if name not in (*_ROPE_SPELLINGS, *_BESIDE_ROPE_SCALING)}
    replaces_scaling = any(name in changes for name in _ROPE_SPELLINGS)
    if "full_attention" in new or "sliding_attention" in new:
        old = old if "full_attention" in old else {"full_attention": old}
        rope = {**old, **{kind: _merged(old.get(kind) or {}, own, True) for kind, own in new.items()}}
    elif "full_attention" in old:
        rope = {**old, "full_attention": _merged(old["full_attention"], new, replaces_scaling)}
    else:
        rope = _merged(old, new, replaces_scaling)
        # Only this spelling is read by every config class, the ones with a RoPE for each type of layer included.
        beside = {name: rope.pop(name) for name in _BESIDE_ROPE_SCALING if name in rope}
        return rest | beside | {"rope_scaling": rope or None}
    return rest | {"rope_parameters": rope}


def _merged(old: dict[str, Any], new: Any, replaces_scaling: bool) -> dict[str, Any]:
    if not isinstance(new, Mapping):
        raise StartError(f"--hf-overrides has {new!r} for a layer type's RoPE, but it must be a JSON object.")
    is_new_kind = replaces_scaling and (not new or "rope_type" in new)
    return {name: value for name, value in old.items() if not is_new_kind or name in _BESIDE_ROPE_SCALING} | dict(new)


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = {name: config[name] for name in _BESIDE_ROPE_SCALING if config.get(name) is not None}
    for spelling in _ROPE_SPELLINGS:
        if not isinstance(part := config.get(spelling) or {}, Mapping):
            raise StartError(f"{spelling} is {part!r}, but it must be a JSON object.")
        rope |= {"rope_type" if name == "type" else name: value for name, value in part.items()}
    return rope
