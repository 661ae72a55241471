"""Loads another checkpoint into a live model. No tensor moves, so the CUDA graphs stay valid."""

from collections.abc import Mapping
from typing import Any

from aserve.checkpoint.config import UNDECLARED_ENTRIES
from aserve.checkpoint.tensors import stored_tensors
from aserve.engine.distributed.agreement import Exchange
from aserve.errors import StartError
from aserve.layers.weights import Tensors
from aserve.messages import UpdateWeights
from aserve.models.decoder import Decoder
from aserve.models.registry import open_checkpoint
from aserve.models.vision.tower import VisionTower

# Entries of a config that change no arithmetic, or whose effect the tensors themselves show.
_MAY_DIFFER = frozenset(
    """
    _name_or_path transformers_version architectures auto_map use_cache initializer_range attention_dropout
    bos_token_id eos_token_id pad_token_id dtype quantization_config compression_config tie_word_embeddings
    """.split()  # noqa: SIM905
)


def update_weights(
    model: Decoder,
    update: UpdateWeights,
    hf_overrides: Mapping[str, Any] | None,
    exchange: Exchange,
    tower: VisionTower | None = None,
) -> str | None:
    """Every rank checks before any writes. Returns why the old weights stay, or None. A draft keeps its weights."""
    tensors: Tensors = {}
    tower_tensors: Tensors = {}
    error = None
    try:
        checkpoint = open_checkpoint(update.model, update.revision, hf_overrides, runner="generate")
        _check_same_model(model.config, checkpoint.config)
        tensors = stored_tensors(checkpoint, "auto")
        model.check(tensors)
        if tower:
            tower.check(tower_tensors := tower.stored_tensors(checkpoint, "auto"))
    except StartError as refusal:
        error = str(refusal)
    if first_error := next(filter(None, exchange(error)), None):
        return first_error
    model.load(tensors)
    if tower:
        tower.load(tower_tensors)
    return None


def _check_same_model(live: Any, other: Any) -> None:
    """Tensors of the right shapes would still give wrong logprobs under, say, another `rope_theta`."""
    ours, theirs = live.to_dict(), other.to_dict()
    for name in sorted({*(ours.keys() & theirs.keys()), *UNDECLARED_ENTRIES} - _MAY_DIFFER):
        if (old := ours.get(name)) != (new := theirs.get(name)):
            raise StartError(f"The checkpoint has {name} {new!r}, but the model runs with {old!r}.")
