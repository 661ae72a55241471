"""Builds a draft beside its target. Its attention layers join the target's, and so share its KV pool."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.loading import load_dummy_weights, load_weights
from aserve.checkpoint.tensors import stored_names, stored_tensors
from aserve.errors import StartError
from aserve.layers.parallel import IndivisibleError
from aserve.layers.weights import Weights
from aserve.models.decoder import Decoder
from aserve.models.drafts.base import DraftModel
from aserve.models.loader import BuildOptions, config_as_stored


class Draft(NamedTuple):
    model_class: type[DraftModel]
    checkpoint: Checkpoint
    target: Checkpoint


def build_draft(draft: Draft, model: Decoder, options: BuildOptions) -> tuple[DraftModel, Weights]:
    """Its weights are allocated, but not loaded."""
    with _naming(draft):
        return _build(draft, draft.checkpoint.config, stored_names(draft.checkpoint), model, options)


def load_draft(draft: Draft, model: Decoder, options: BuildOptions, load_format: str, seed: int) -> DraftModel:
    if load_format == "dummy":
        draft_model, weights = build_draft(draft, model, options)
        load_dummy_weights(weights, options.device, seed + 1)
        return draft_model
    with _naming(draft):
        tensors = stored_tensors(draft.checkpoint, load_format if draft.checkpoint is draft.target else "auto")
        config = draft.checkpoint.config
        if not draft.model_class.is_head:
            config = config_as_stored(config, tensors)
        draft_model, weights = _build(draft, config, tensors.keys(), model, options)
        # Drafts are published with copies of the target's tensors, or inside the target's own checkpoint.
        load_weights(weights, tensors, allow_unused=True)
    return draft_model


def _build(
    draft: Draft, config: Any, names: Collection[str], model: Decoder, options: BuildOptions
) -> tuple[DraftModel, Weights]:
    if not draft.model_class.follows_quantization_flag:
        options = replace(options, quantization=None)
    scope = replace(
        options.scope(config, names),
        attention_layers=model.attention_layers,
        state_caches=model.state_caches,
        kernel_checks=model.kernel_checks,
        weights=Weights(tensors=model.weights.tensors),
    )
    return draft.model_class(scope, config, model, draft.target.config), scope.weights


@contextmanager
def _naming(draft: Draft) -> Iterator[None]:
    try:
        yield
    except IndivisibleError as error:
        raise IndivisibleError(f"in the draft, {error}") from error
    except StartError as error:
        raise StartError(f"The draft {draft.checkpoint.name} cannot be loaded. {error}") from error
