"""Builds a model's FlashInfer kernels ahead of its first start. The config is enough, and no GPU is needed."""

import torch

from aserve.attention.choice import possible_libraries
from aserve.attention.flashinfer.backend import unsupported
from aserve.attention.flashinfer.builds import build_libraries, target_capabilities
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.tensors import stored_names
from aserve.engine.plan import describe_layers
from aserve.engine.startup.resolve import resolve_context_length, resolve_dtype
from aserve.errors import StartError
from aserve.models.decoder import Decoder
from aserve.models.fallback.choice import choose_fallback
from aserve.models.fallback.loader import build_fallback
from aserve.models.loader import BuildOptions
from aserve.models.registry import find_decoder, find_family
from aserve.settings.engine import EngineSettings


def build_kernels(settings: EngineSettings, checkpoint: Checkpoint) -> list[str]:
    """Returns a line for each kind of attention layer."""
    if checkpoint.pooling and checkpoint.pooling.is_encoder:
        return ["An encoder uses nothing of FlashInfer."]
    capabilities = target_capabilities()
    if not capabilities:
        raise StartError("There is no GPU to build for; name one, as in FLASHINFER_CUDA_ARCH_LIST='9.0a' for an H100.")
    dtype = resolve_dtype(settings, checkpoint, on_gpu=True)
    fallback = choose_fallback(settings, checkpoint)
    options = BuildOptions(torch.device("meta"), dtype, resolve_context_length(settings, checkpoint, fallback))
    if fallback:
        model: Decoder = build_fallback(fallback, checkpoint, options)
    else:
        scope = options.scope(checkpoint.config, stored_names(checkpoint))
        model = (find_decoder if checkpoint.pooling else find_family)(checkpoint.config)(scope, checkpoint.config)
    specs = dict.fromkeys(layer.spec for layer in model.attention_layers)
    wanted = {spec: set().union(*(possible_libraries(spec, one) for one in capabilities)) for spec in specs}
    build_libraries(set().union(*wanted.values()), capabilities)
    return [
        f"{describe_layers(spec)}: built {', '.join(sorted(map(str, libraries)))}."
        if libraries
        else f"{describe_layers(spec)}: nothing of FlashInfer to build, because "
        f"{unsupported(spec) or 'the GPU is too old'}."
        for spec, libraries in wanted.items()
    ]
