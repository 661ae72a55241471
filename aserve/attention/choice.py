"""Picks the back end for one kind of attention layer, and proves it."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aserve.attention.base import AttentionSpec, Backend, Limits
from aserve.attention.flashinfer.backend import FlashInferBackend, SharedBackend, unsupported
from aserve.attention.flashinfer.builds import Library, build_libraries, device_capability, missing_tool, runs_on
from aserve.attention.reference import TorchBackend
from aserve.attention.selfcheck import SelfCheck
from aserve.attention.sparse import SparseTorchBackend, SparseTritonBackend
from aserve.attention.triton import TritonBackend
from aserve.kernels.launch import compile_only
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

# FlashInfer's kernels that replace ours for the prompt chunks of eager steps, best first, once they are built.
FASTER_ON_PROMPTS = ("fa3",)

_BACKENDS: dict[str, type[Backend]] = {"flashinfer": FlashInferBackend, "triton": TritonBackend, "torch": TorchBackend}


class BackendChoice(NamedTuple):
    backend: type[Backend]
    note: str = ""  # Why it is not the one that was asked for.
    decodes: str | None = None  # The generation of FlashInfer's kernels for this part of a step.
    chunks: str | None = None

    def create(self, spec: AttentionSpec, limits: Limits, cache_group: int = 0) -> Backend:
        if issubclass(self.backend, FlashInferBackend):
            return self.backend(spec, limits, cache_group, decodes=self.decodes, chunks=self.chunks)
        return self.backend(spec, limits, cache_group)

    def libraries(self, spec: AttentionSpec) -> set[Library]:
        return {Library.of(spec, generation) for generation in (self.decodes, self.chunks) if generation}

    def __str__(self) -> str:
        parts = {"decodes": self.decodes, "prompts": self.chunks}
        kernels = ", ".join(f"{generation} for {part}" for part, generation in parts.items() if generation)
        return self.backend.name + (f" ({kernels})" if kernels else "") + (f", {self.note}" if self.note else "")


def choose_backend(
    settings: EngineSettings, spec: AttentionSpec, limits: Limits, faster_on_prompts: Sequence[str] = FASTER_ON_PROMPTS
) -> BackendChoice:
    default = TritonBackend if limits.device.type == "cuda" else TorchBackend
    name = "flashinfer" if spec.latent and settings.enable_flashinfer_mla else settings.attention_backend
    if spec.top_k:
        sparse = SparseTritonBackend if default is TritonBackend else SparseTorchBackend
        is_wanted = name in ("auto", sparse.name)
        return BackendChoice(sparse, "" if is_wanted else f"not {name}, because it has no sparse attention here")
    if name == "auto":
        usable = not (settings.disable_flashinfer or spec.latent or SharedBackend.refusal(spec, limits))
        built = _first_built(spec, limits, faster_on_prompts) if usable else None
        return BackendChoice(SharedBackend, chunks=built) if built else BackendChoice(default)

    wanted = _BACKENDS[name]
    choice, refusal = BackendChoice(wanted), wanted.refusal(spec, limits)
    if name == "flashinfer" and not refusal and limits.drafts and not spec.latent:
        refusal = "it needs the lengths on the host, and only the device knows how many drafts were accepted"
    if name == "flashinfer" and not refusal:
        capability = device_capability(limits.device)
        if spec.latent:
            choice = BackendChoice(SharedBackend, decodes=_latent_generation(capability))
        else:
            choice = BackendChoice(wanted, decodes="fa2", chunks=_first_built(spec, limits, faster_on_prompts) or "fa2")
        if not all(library.is_built(capability) for library in choice.libraries(spec)):
            refusal = missing_tool()
    return BackendChoice(default, f"not {name}, because {refusal}") if refusal else choice


def possible_libraries(spec: AttentionSpec, capability: int) -> set[Library]:
    """All that any setting would use for such layers."""
    generations = [_latent_generation(capability)] if spec.latent else ["fa2", *FASTER_ON_PROMPTS]
    return {Library.of(spec, one) for one in generations if runs_on(one, capability) and not unsupported(spec)}


def _latent_generation(capability: int) -> str:
    return "fa3" if runs_on("fa3", capability) else "fa2"


def _first_built(spec: AttentionSpec, limits: Limits, generations: Sequence[str]) -> str | None:
    capability = device_capability(limits.device)
    return next((one for one in generations if Library.of(spec, one).is_built(capability)), None)


def prepare_self_checks(
    choices: Mapping[AttentionSpec, BackendChoice], limits: Limits, chunk_slots: int
) -> dict[AttentionSpec, SelfCheck]:
    """One for each choice that needs it. Their Triton kernels are asked for, so that they can compile meanwhile."""
    checks = {}
    for spec, choice in choices.items():
        if choice.backend is not TorchBackend and not spec.top_k:  # A sparse layer brings its own check.
            check = checks[spec] = SelfCheck(spec, limits, chunk_slots)
        if choice.backend is TritonBackend and limits.device.type == "cuda":
            with compile_only():
                list(check.outputs(choice.create(spec, check.limits)))
    return checks


def proven_backend(choice: BackendChoice, check: SelfCheck) -> BackendChoice:
    """`choice` if it agrees with the torch back end on this shape, or else the fastest one that does."""
    spec, limits = check.spec, check.limits
    if issubclass(choice.backend, FlashInferBackend):
        try:
            build_libraries(choice.libraries(spec), [device_capability(limits.device)])
            fault = check.fault(choice.create(spec, limits))
        except Exception as error:  # Its import, nvcc and its launches each fail in their own way.
            logger.debug("FlashInfer failed.", exc_info=True)
            fault = f"it failed with {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        if fault is None:
            return choice
        choice = BackendChoice(TritonBackend, f"not flashinfer, because {fault}")
    fault = check.fault(choice.create(spec, limits))
    return BackendChoice(TorchBackend, f"not {choice.backend.name}, because {fault}") if fault else choice
