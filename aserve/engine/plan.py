"""Resolves settings, checkpoint and machine into what will run, before any weight is read."""

import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import Choice, choose_backend
from aserve.engine.speculation.plan import Speculation, resolve_speculation
from aserve.errors import StartError
from aserve.layers.formats import Quantization
from aserve.layers.parallel import ALONE, Group, IndivisibleError
from aserve.layers.rope import trained_context
from aserve.models.checkpoint import Checkpoint
from aserve.models.decoder import Decoder
from aserve.models.draft_loader import outline_draft
from aserve.models.families import find_family
from aserve.models.loader import checkpoint_quantization, outline_model
from aserve.settings.engine import EngineSettings

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
_LAUNCH_WORK = 400 << 30  # Tokens times a layer's bytes: what a GPU gets through while Python launches that layer.
_MIN_GRAPH_TOKENS, _MAX_GRAPH_TOKENS = 2560, 8192
_MAX_REQUESTS = 4096


@dataclass(frozen=True)
class Plan:
    limits: Limits
    dtype: torch.dtype
    seed: int
    weight_bytes: int
    token_bytes: int  # Of KV, over all layers.
    prefill_budget: int
    attention: dict[AttentionSpec, Choice]  # In the order of the cache groups. The self-check may replace a choice.
    wanted_graph_sizes: tuple[int, int]  # For decodes and for steps with chunks, if the back ends allow.
    compile_size: int  # The largest decode step that runs compiled; 0 for none.
    speculation: Speculation | None = None
    draft_bytes: int = 0  # Counted in `weight_bytes` too.
    weight_format: str | None = None  # None for float weights.
    group: Group = ALONE  # All sizes are those of one rank.

    @property
    def decode_graph_size(self) -> int:
        """The largest step of this kind that is captured; 0 for none."""
        return self.wanted_graph_sizes[0] if all(c.backend.captures_decode for c in self.attention.values()) else 0

    @property
    def prefill_graph_size(self) -> int:
        return self.wanted_graph_sizes[1] if all(c.backend.captures_prefill for c in self.attention.values()) else 0

    @property
    def max_samples(self) -> int:
        return _max_samples(self.limits, self.speculation)

    @property
    def max_step_tokens(self) -> int:
        return self.prefill_budget + self.max_samples

    def describe(self) -> dict[str, object]:
        return {
            "device": str(self.limits.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantization": self.weight_format,
            "tp_size": self.group.size,
            "context_length": self.limits.context_length,
            "max_running_requests": self.limits.max_requests,
            "chunked_prefill_size": self.prefill_budget,
            "random_seed": self.seed,
            "attention": [
                {"layers": describe_layers(spec), "backend": choice.backend.name, "fallback": choice.note or None}
                for spec, choice in self.attention.items()
            ],
            "decode_graph_size": self.decode_graph_size,
            "prefill_graph_size": self.prefill_graph_size,
            "compile_size": self.compile_size,
            "speculation": self.speculation and str(self.speculation),
        }

    def lines(self) -> list[str]:
        """The same for people."""
        limits, weights = self.limits, self.weight_format or str(self.dtype).removeprefix("torch.")
        decodes = "tokens" if self.speculation else "requests"
        kinds = [("decodes", decodes, self.decode_graph_size), ("prompts", "tokens", self.prefill_graph_size)]
        graphs = [
            f"{kind} of up to {size} {unit}" if size else f"not for {kind}, which the attention plans on the host"
            for (kind, unit, size), wanted in zip(kinds, self.wanted_graph_sizes, strict=True)
            if wanted
        ]
        return [
            *([f"Ranks: {self.group.size}. The sizes below are those of each."] if self.group.size > 1 else []),
            f"Model: {self.weight_bytes / (1 << 30):.2f} GiB of {weights} weights on "
            f"{limits.device}, {self.token_bytes / 1024:g} KiB of KV for each token.",
            f"Limits: {limits.context_length} tokens of context, {limits.max_requests} running requests, "
            f"{self.prefill_budget} prompt tokens in a step.",
            *(f"Attention, {describe_layers(spec)}: {choice}." for spec, choice in self.attention.items()),
            f"CUDA graphs: {'; '.join(graphs) or 'off'}. "
            f"torch.compile: {f'decodes of up to {self.compile_size} {decodes}' if self.compile_size else 'off'}.",
            *([f"Speculation: {self.speculation}."] if self.speculation else []),
        ]


def describe_layers(spec: AttentionSpec) -> str:
    shape = f"{spec.heads} heads of {spec.key_width} over {spec.kv_heads} KV"
    if spec.latent:
        shape = f"{spec.heads} heads over a latent of {spec.value_width}+{spec.key_width - spec.value_width}"
    options = {"window": spec.window, "softcap": spec.softcap}
    shape += "".join(f", {name} {value:g}" for name, value in options.items() if value)
    return f"{shape}, 8-bit cache" if spec.narrow_cache else shape


def resolve_plan(
    settings: EngineSettings, checkpoint: Checkpoint, rank: int = 0, device: torch.device | None = None
) -> Plan:
    """`device` is one to plan for although this machine lacks it."""
    _refuse_contradictions(settings)
    find_family(checkpoint.config)
    device = device or _device(settings.device, rank % settings.ranks_per_node)
    on_gpu = device.type == "cuda"
    dtype = resolve_dtype(settings, checkpoint, on_gpu)
    context_length = resolve_context_length(settings, checkpoint)
    max_requests = settings.max_running_requests or (512 if on_gpu else 64)
    if max_requests > _MAX_REQUESTS:
        raise StartError(f"--max-running-requests is at most {_MAX_REQUESTS}; further requests wait in the queue.")
    if settings.page_size.bit_count() != 1:
        raise StartError(f"--page-size must be a power of two, not {settings.page_size}.")
    if settings.chunked_prefill_size == 0:
        raise StartError("--chunked-prefill-size must be positive, or -1 to never split a prompt.")
    budget = settings.chunked_prefill_size or (8192 if on_gpu else 512)
    budget = context_length if budget < 0 else budget

    quantization = checkpoint_quantization(checkpoint, settings.quantization)
    speculation, group = resolve_speculation(settings, checkpoint, max_requests), Group(rank, settings.tp_size)
    limits = Limits(device, settings.page_size, max_requests, context_length, speculation.steps if speculation else 0)
    outline_for = partial(_outline, checkpoint, dtype, context_length, quantization, speculation)
    try:
        outline, weight_bytes, draft_bytes = outline_for(group)
    except IndivisibleError as error:
        heads = checkpoint.config.num_attention_heads
        sizes = [str(size) for size in range(1, heads + 1) if heads % size == 0 and _divides(outline_for, size)]
        raise StartError(f"--tp {group.size} does not fit, because {error}; use one of {', '.join(sizes)}.") from None
    samples, narrow = _max_samples(limits, speculation), _narrow_cache(settings, device)
    specs = [replace(spec, narrow_cache=narrow) for spec in outline.specs]
    attention = {spec: choose_backend(settings, spec, limits) for spec in specs}
    graphs = on_gpu and not settings.disable_cuda_graph
    decode_graphs = graphs and not settings.disable_decode_cuda_graph
    prefill_graphs = graphs and not settings.disable_prefill_cuda_graph
    # Longer steps need no graph, since they keep the GPU busy for more time than launching them takes.
    graph_tokens = _LAUNCH_WORK * len(outline.blocks) // weight_bytes // 256 * 256
    graph_tokens = min(max(graph_tokens, _MIN_GRAPH_TOKENS), _MAX_GRAPH_TOKENS)
    width = limits.drafts + 1  # The flags count requests, and each draft is a decode.
    return Plan(
        limits=limits,
        dtype=dtype,
        seed=secrets.randbits(31) if settings.random_seed is None else settings.random_seed % (1 << 63),
        weight_bytes=weight_bytes + draft_bytes,
        token_bytes=sum(specs[cache.group].token_bytes for cache in outline.caches),
        prefill_budget=budget,
        attention=attention,
        wanted_graph_sizes=(
            min((settings.cuda_graph_max_bs or samples) * width, samples) if decode_graphs else 0,
            min(graph_tokens, budget + samples) if prefill_graphs else 0,
        ),
        compile_size=min(_compiled_requests(settings, limits.device) * width, samples),
        speculation=speculation,
        draft_bytes=draft_bytes,
        weight_format=quantization.format.name if quantization else None,
        group=group,
    )


def _outline(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    context_length: int,
    quantization: Quantization | None,
    speculation: Speculation | None,
    group: Group,
) -> tuple[Decoder, int, int]:
    """The model, the bytes of its weights, and those of its draft's."""
    outline, weight_bytes = outline_model(checkpoint, dtype, context_length, quantization, group)
    draft = speculation and speculation.draft
    return outline, weight_bytes, outline_draft(draft, outline, checkpoint, context_length) if draft else 0


def _divides(outline_for: Callable[[Group], object], ranks: int) -> bool:
    try:
        outline_for(Group(0, ranks))
    except IndivisibleError:
        return False
    return True


def _max_samples(limits: Limits, speculation: Speculation | None) -> int:
    """In one step, and so also the most decodes."""
    return limits.max_requests + (speculation.max_requests * speculation.steps if speculation else 0)


def _narrow_cache(settings: EngineSettings, device: torch.device) -> bool:
    if settings.kv_cache_dtype == "auto":
        return False
    if device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartError(f"{torch.cuda.get_device_name(device)} has no 8-bit floats; drop --kv-cache-dtype.")
    return True


def _refuse_contradictions(settings: EngineSettings) -> None:
    wishes = {
        "--attention-backend flashinfer": settings.attention_backend == "flashinfer",
        "--enable-flashinfer-mla": settings.enable_flashinfer_mla,
    }
    for flag, given in wishes.items():
        if given and settings.disable_flashinfer:
            raise StartError(f"{flag} contradicts --disable-flashinfer; drop one of them.")


def _compiled_requests(settings: EngineSettings, device: torch.device) -> int:
    if not settings.enable_torch_compile:
        return 0
    if device.type == "cpu" and not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise StartError(f"--enable-torch-compile needs {compiler} on the CPU; install it, set CXX, or drop the flag.")
    return settings.torch_compile_max_bs


def _device(name: str, offset: int) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise StartError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(number or 0) + offset
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise StartError(f"PyTorch finds no GPU {index} on this machine; use --device cpu or another GPU.")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartError(
            f"{torch.cuda.get_device_name(index)} is older than the A100, the oldest GPU that aserve's kernels run on; "
            "use --device cpu."
        )
    return torch.device("cuda", index)


def resolve_dtype(settings: EngineSettings, checkpoint: Checkpoint, on_gpu: bool) -> torch.dtype:
    if settings.dtype != "auto":
        return _DTYPES[settings.dtype]
    if not on_gpu:
        return torch.float32  # Most CPUs only emulate 16-bit products.
    return torch.float16 if str(checkpoint.config.dtype).removeprefix("torch.") == "float16" else torch.bfloat16


def resolve_context_length(settings: EngineSettings, checkpoint: Checkpoint) -> int:
    trained = trained_context(checkpoint.config)
    if settings.context_length is not None and settings.context_length > trained:
        raise StartError(
            f"--context-length {settings.context_length} exceeds the model's {trained} positions; lower it."
        )
    return settings.context_length or trained
