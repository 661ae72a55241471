"""Builds and loads the fallback. transformers' model code takes seconds to import, so that happens only here."""

from typing import TYPE_CHECKING

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.tensors import stored_tensors
from aserve.models.fallback.choice import Fallback
from aserve.models.loader import BuildOptions

if TYPE_CHECKING:
    from aserve.models.fallback.decoder import TransformersDecoder

_LIVE_ACTIVATIONS = 4  # An unfused gated MLP holds three of its widest at once, beside the residual stream.


def build_fallback(fallback: Fallback, checkpoint: Checkpoint, options: BuildOptions) -> "TransformersDecoder":
    from aserve.models.fallback.decoder import TransformersDecoder

    decoder = TransformersDecoder(options.scope(checkpoint.config, ()), checkpoint.config, fallback)
    fallback.token_bytes = _LIVE_ACTIVATIONS * decoder.probe.token_bytes
    if decoder.probe.reads_on_host:
        fallback.eager_cause = "the model's code reads tensors on the host"
    return decoder


def load_fallback(
    fallback: Fallback, checkpoint: Checkpoint, options: BuildOptions, load_format: str, seed: int
) -> "TransformersDecoder":
    from aserve.models.fallback.selfcheck import prove

    decoder = build_fallback(fallback, checkpoint, options)
    if load_format == "dummy":
        decoder.load_dummy(seed)
    else:
        decoder.load(stored_tensors(checkpoint, load_format))
    prove(decoder)
    return decoder
