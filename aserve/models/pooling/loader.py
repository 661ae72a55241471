"""Builds a pooling model from a checkpoint's description, and finds its tensors."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import AttentionLayer, StateCache
from aserve.checkpoint.files import map_module_weights, map_weights
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.loading import load_dummy_weights, load_weights
from aserve.checkpoint.pooling import DenseConfig, PoolingConfig
from aserve.checkpoint.tensors import stored_names, stored_tensors
from aserve.layers.embedding import LM_HEAD, ParallelLMHead
from aserve.layers.encoder import Function
from aserve.layers.pooler import Dense, Pooler
from aserve.layers.quant.scheme import UNQUANTIZED
from aserve.layers.weights import KernelChecks, Tensors, Weights
from aserve.models.decoder import Decoder
from aserve.models.loader import BuildOptions, config_as_stored
from aserve.models.pooling.encoder import Encoder
from aserve.models.registry import ENCODERS, find_decoder


@dataclass(frozen=True)
class PoolingModel:
    backbone: Encoder | Decoder
    pooler: Pooler
    hidden_size: int
    weights: Weights  # Of both.
    kernel_checks: KernelChecks
    attention_layers: list[AttentionLayer]  # Those with a cache.
    state_caches: list[StateCache]


def build_pooling_model(checkpoint: Checkpoint, names: Collection[str], options: BuildOptions) -> PoolingModel:
    """Its weights are allocated, but not loaded."""
    config, pooling = checkpoint.config, _pooling(checkpoint)
    scope = options.scope(config, names)
    head = replace(scope, dtype=torch.float32, quantization=UNQUANTIZED)
    backbone: Encoder | Decoder
    stages: list[Function] = []
    if family := ENCODERS.get(config.model_type):
        backbone = family.build(scope, config)
        if pooling.has_classifier:
            stages = family.classifier(head, config)
    else:
        if not pooling.label_tokens:  # Nothing reads `lm_head`, and a tied one takes no memory.
            config = copy.copy(config)
            config.tie_word_embeddings = True
        backbone = find_decoder(config)(scope, config)
        if pooling.label_tokens:
            stages = [partial(_log_odds, backbone.lm_head, pooling.label_tokens)]
        elif pooling.has_classifier:
            stages = [Dense(head / "score", config.hidden_size, config.num_labels, bias=scope.has("score.bias"))]
        else:
            scope.weights.ignored_prefixes.append("score.")
    for stage in pooling.stages:
        if isinstance(stage, DenseConfig):
            own = head / stage.path / "linear"
            stages.append(Dense(own, stage.in_features, stage.out_features, stage.activation, stage.bias))
        else:
            stages.append(F.normalize)
    return PoolingModel(
        backbone,
        Pooler(pooling.modes, stages, pooling.size),
        config.hidden_size,
        scope.weights,
        scope.kernel_checks,
        scope.attention_layers,
        scope.state_caches,
    )


def build_as_stored(checkpoint: Checkpoint, options: BuildOptions, load_format: str) -> tuple[PoolingModel, Tensors]:
    """The model, and the tensors to load into it."""
    pooling = _pooling(checkpoint)
    if family := ENCODERS.get(checkpoint.config.model_type):
        stored = map_weights(checkpoint, load_format)
        tensors = {name.removeprefix(family.prefix): tensor for name, tensor in stored.items()}
    else:
        tensors = stored_tensors(checkpoint, load_format)
        if pooling.label_tokens:
            checkpoint = replace(checkpoint, config=config_as_stored(checkpoint.config, tensors))
        else:
            tensors.pop(LM_HEAD, None)
    for stage in pooling.stages:
        if isinstance(stage, DenseConfig):
            stored = map_module_weights(checkpoint, stage.path)
            tensors |= {f"{stage.path}.{name}": tensor for name, tensor in stored.items()}
    return build_pooling_model(checkpoint, tensors.keys(), options), tensors


def load_pooling_model(
    checkpoint: Checkpoint, options: BuildOptions, load_format: str, seed: int, check_cancelled: Callable[[], None]
) -> PoolingModel:
    if load_format == "dummy":
        model = build_pooling_model(checkpoint, stored_names(checkpoint), options)
        load_dummy_weights(model.weights, options.device, seed)
        return model
    model, tensors = build_as_stored(checkpoint, options, load_format)
    load_weights(model.weights, tensors, on_progress=lambda done, total: check_cancelled())
    return model


def _pooling(checkpoint: Checkpoint) -> PoolingConfig:
    assert checkpoint.pooling
    return checkpoint.pooling


def _log_odds(lm_head: ParallelLMHead, tokens: tuple[int, ...], pooled: Tensor) -> Tensor:
    """The logit of the token for "yes", less that of the token for "no" if there is one."""
    logits = F.linear(pooled, torch.stack([lm_head.weight[token] for token in tokens]).float()) * lm_head.scale
    if lm_head.softcap:
        logits = (logits / lm_head.softcap).tanh() * lm_head.softcap
    return logits.diff() if len(tokens) == 2 else logits
