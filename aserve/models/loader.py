"""Builds a model from a checkpoint's config, and loads its weights."""

import copy
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.loading import load_dummy_weights
from aserve.checkpoint.quantization import find_quantization
from aserve.checkpoint.tensors import stored_names, stored_tensors
from aserve.layers.embedding import LM_HEAD, stores_untied_head
from aserve.layers.parallel import SINGLE_RANK, TPGroup
from aserve.layers.scope import Scope
from aserve.layers.weights import Tensors
from aserve.models.decoder import Decoder
from aserve.models.registry import find_family

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildOptions:
    """What decides a model's tensors, beside its checkpoint. On the meta device they take no memory."""

    device: torch.device
    dtype: torch.dtype
    context_length: int
    quantization: str | None = None  # --quantization.
    fp8_kv_cache: bool = False
    max_drafts: int = 0
    tp_group: TPGroup = SINGLE_RANK

    def scope(self, config: Any, names: Collection[str]) -> Scope:
        """`names` are the checkpoint's tensors, if they are known."""
        return Scope(
            device=self.device,
            dtype=self.dtype,
            context_length=self.context_length,
            fp8_kv_cache=self.fp8_kv_cache,
            max_drafts=self.max_drafts,
            tp_group=self.tp_group,
            quantization=find_quantization(config, self.quantization, names),
            stored_names=names,
        )


def build_model(config: Any, names: Collection[str], options: BuildOptions) -> Decoder:
    """Its weights are allocated, but not loaded."""
    return find_family(config)(options.scope(config, names), config)


def load_model(
    checkpoint: Checkpoint,
    options: BuildOptions,
    load_format: str = "auto",
    seed: int = 0,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Decoder:
    if load_format == "dummy":
        model = build_model(checkpoint.config, stored_names(checkpoint), options)
        load_dummy_weights(model.weights, options.device, seed)
        return model

    tensors = stored_tensors(checkpoint, load_format)
    model = build_model(config_as_stored(checkpoint.config, tensors), tensors.keys(), options)
    is_watched = options.tp_group.rank == 0 and os.isatty(2)
    with tqdm(desc="Loading weights", unit="B", unit_scale=True, disable=not is_watched) as bar:

        def show_progress(done: int, total: int) -> None:
            check_cancelled()
            bar.total = total
            bar.update(done - bar.n)

        model.load(tensors, show_progress)
    return model


def config_as_stored(config: Any, tensors: Tensors) -> Any:
    """As in transformers, a stored head that differs from the embedding wins over `tie_word_embeddings`."""
    if config.tie_word_embeddings and stores_untied_head(tensors):
        logger.warning("The config ties %s to the embedding, but the stored one differs and is used.", LM_HEAD)
        config = copy.copy(config)
        config.tie_word_embeddings = False
    return config
