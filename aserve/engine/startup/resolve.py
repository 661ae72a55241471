"""Resolves settings, checkpoint and machine into what will run, before any weight is read."""

import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace

import torch

from aserve.attention.base import Limits
from aserve.attention.choice import choose_backend
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.quantization import find_quantization
from aserve.checkpoint.tensors import stored_names
from aserve.engine.kv_pool import lay_out, with_states
from aserve.engine.plan import Plan, most_samples
from aserve.engine.speculation.config import resolve_speculation
from aserve.errors import StartError
from aserve.layers.parallel import IndivisibleError, TPGroup
from aserve.layers.rope import trained_context
from aserve.models.decoder import Decoder
from aserve.models.drafts.loader import build_draft
from aserve.models.loader import BuildOptions, build_model
from aserve.models.registry import find_family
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
_MAX_STEP_TOKENS = 1 << 16  # Buffers grow with a step, and a longer one is no faster.
_MAX_REQUESTS = 4096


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
    budget = context_length if budget < 0 else min(budget, max(context_length, _MAX_STEP_TOKENS))

    speculation, tp_group = resolve_speculation(settings, checkpoint, max_requests), TPGroup(rank, settings.tp_size)
    limits = Limits(device, settings.page_size, max_requests, context_length, speculation.steps if speculation else 0)
    options = BuildOptions(
        device=torch.device("meta"),
        dtype=dtype,
        context_length=context_length,
        quantization=settings.quantization,
        fp8_kv_cache=_uses_fp8_kv_cache(settings, device),
        max_drafts=limits.drafts,
    )
    names = stored_names(checkpoint)

    def build_meta_model(tp_group: TPGroup) -> tuple[Decoder, int]:
        """The model without memory, and the bytes of its draft's weights."""
        sharded, draft = replace(options, tp_group=tp_group), speculation and speculation.draft
        model = build_model(checkpoint.config, names, sharded)
        return model, build_draft(draft, model, sharded)[1].nbytes if draft else 0

    try:
        model, draft_bytes = build_meta_model(tp_group)
    except IndivisibleError as error:
        heads = checkpoint.config.num_attention_heads
        sizes = [str(size) for size in range(1, heads + 1) if heads % size == 0 and _divides(build_meta_model, size)]
        raise StartError(
            f"--tp {tp_group.size} does not fit, because {error}; use one of {', '.join(sizes)}."
        ) from None
    samples, weight_bytes = most_samples(limits, speculation), model.weights.nbytes
    specs = dict.fromkeys(layer.spec for layer in model.attention_layers)
    attention = {spec: choose_backend(settings, spec, limits) for spec in specs}
    graphs = on_gpu and not settings.disable_cuda_graph
    decode_graphs = graphs and not settings.disable_decode_cuda_graph
    prefill_graphs = graphs and not settings.disable_prefill_cuda_graph
    # Longer steps need no graph, since they keep the GPU busy for more time than launching them takes.
    graph_tokens = _LAUNCH_WORK * len(model.layers) // weight_bytes // 256 * 256
    graph_tokens = min(max(graph_tokens, _MIN_GRAPH_TOKENS), _MAX_GRAPH_TOKENS)
    tokens_per_decode = limits.drafts + 1  # The flags count requests, and the graphs tokens.
    return Plan(
        limits=limits,
        dtype=dtype,
        seed=secrets.randbits(31) if settings.random_seed is None else settings.random_seed % (1 << 63),
        weight_bytes=weight_bytes + draft_bytes,
        kv_layout=with_states(lay_out(model.attention_layers), model.state_caches, settings.page_size),
        prefill_budget=budget,
        attention=attention,
        wanted_graph_sizes=(
            min((settings.cuda_graph_max_bs or samples) * tokens_per_decode, samples) if decode_graphs else 0,
            min(graph_tokens, budget + samples) if prefill_graphs else 0,
        ),
        compile_size=min(_compiled_requests(settings, limits.device) * tokens_per_decode, samples),
        speculation=speculation,
        draft_bytes=draft_bytes,
        other_kernels=tuple(model.kernel_checks),
        weight_format=find_quantization(checkpoint.config, settings.quantization, names).name,
        tp_group=tp_group,
    )


def _divides(build: Callable[[TPGroup], object], ranks: int) -> bool:
    try:
        build(TPGroup(0, ranks))
    except IndivisibleError:
        return False
    return True


def _uses_fp8_kv_cache(settings: EngineSettings, device: torch.device) -> bool:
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
