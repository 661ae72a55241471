"""A checkpoint's tensors under the names that transformers gives them, whichever trainer saved them."""

import re
from collections.abc import Iterable

from torch import Tensor

from aserve.checkpoint.files import list_tensors, map_weights
from aserve.checkpoint.folder import Checkpoint

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # Of trainers.
# Some releases of transformers save Qwen3.5 with its text model's prefix repeated, and before the tower's as well.
_NESTED = re.compile(r"^model\.(language_model\.)+(?=language_model\.|visual\.)")
_BARE = re.compile(r"^(?=(embed_tokens|layers\.|norm\.|per_layer_))")  # Saved without its head.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")  # In a multimodal wrapper.
_BESIDE_LANGUAGE_MODEL = ("lm_head.", "mtp.")
_TOWER = "visual."  # Of Qwen2.5-VL, whose text model has no prefix of its own.
_AUDIO_PARTS = ("audio_tower.", "embed_audio.")
_VISION_PARTS = (_TOWER, "vision_", "embed_vision.", "multi_modal_projector.", "mm_projector.", "connector.")
_PREFIXES = {  # Applied in turn.
    "model.blocks.": "model.layers.",  # Kimi K2.5, once transformers has saved it.
    "backbone.": "model.",  # These three are Nemotron-H's.
    "model.embeddings.": "model.embed_tokens.",
    "model.norm_f.": "model.norm.",
}


def stored_names(checkpoint: Checkpoint) -> set[str]:
    """Without a download; empty if the weights are not there yet."""
    return set(_usual_names(list_tensors(checkpoint), checkpoint.is_native).values())


def stored_tensors(checkpoint: Checkpoint, load_format: str) -> dict[str, Tensor]:
    """They are memory-mapped, and so cost nothing until they are read."""
    tensors = map_weights(checkpoint, load_format)
    return {usual: tensors[name] for name, usual in _usual_names(tensors, checkpoint.is_native).items()}


def tower_names(stored: Iterable[str], prefixes: tuple[str, ...]) -> dict[str, str]:
    """From the stored names of a wrapper's parts beside its text model, to those names without a leading `model.`."""
    names = {name: _unwrapped(name).removeprefix("model.") for name in stored}
    return {old: new for old, new in names.items() if new.startswith(prefixes)}


def unserved_names(names: Iterable[str], has_tower: bool) -> set[str]:
    """The tensors of a multimodal model's towers that do not run. A trainer's bucket may hold only those."""
    return set(tower_names(names, _AUDIO_PARTS if has_tower else _AUDIO_PARTS + _VISION_PARTS))


def usual_name(name: str, is_native: bool = True) -> str:
    """A type that is not native keeps its own spellings, which transformers reads."""
    inner = _LANGUAGE_MODEL.sub("", name)
    name = _BARE.sub("model.", name) if inner == name else inner if inner.startswith("lm_head") else f"model.{inner}"
    for theirs, ours in _PREFIXES.items() if is_native else ():
        if name.startswith(theirs):
            name = ours + name.removeprefix(theirs)
    return name


def trained_name(name: str, is_native: bool) -> str:
    """For a parameter of a live model, which a trainer may have wrapped."""
    return usual_name(_unwrapped(name), is_native)


def _unwrapped(name: str) -> str:
    return _NESTED.sub("model.", _WRAPPERS.sub("", name))


def _usual_names(stored: Iterable[str], is_native: bool) -> dict[str, str]:
    """A wrapper's towers and projectors are left out, since they load apart."""
    names = {name: _unwrapped(name) for name in stored}
    names = {old: new for old, new in names.items() if not new.startswith(_TOWER)}
    if any(map(_LANGUAGE_MODEL.match, names.values())):
        names = {
            old: new
            for old, new in names.items()
            if _LANGUAGE_MODEL.match(new) or new.startswith(_BESIDE_LANGUAGE_MODEL)
        }
    return {old: usual_name(new, is_native) for old, new in names.items()}
