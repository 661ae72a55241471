"""The flags and values of SGLang and vLLM that stand for settings of ours."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from aserve.errors import StartError
from aserve.settings.convert import KINDS, convert, vllm_size
from aserve.settings.foreign import AS_TP, FROM_CHECKPOINT, NO_EFFECT
from aserve.settings.option import flag

Given = Mapping[str, Any]
"""Every flag of the launch, since some mean something only together."""


class Meaning(NamedTuple):
    settings: Mapping[str, object] = {}
    notice: str | None = None
    subject: str = ""  # The part of the flag that the notice is about, if it is not the whole.


class Translation(NamedTuple):
    kind: type | None  # None leaves the value to the setting's own rules.
    meaning: Callable[[Any, Given], Meaning]


def translate(name: str, value: object, given: Given) -> Meaning:
    kind, meaning = TRANSLATIONS[name]
    return meaning(value if kind is None else _read(name, value, kind), given)


def translate_choice(name: str, value: object) -> Meaning | None:
    """For a setting of ours, a value that only the other servers know."""
    choice = str(value).lower()
    if renamed := _RENAMED_CHOICES.get((name, choice)):
        return Meaning({name: renamed})
    notice, patterns = _IGNORED_CHOICES.get(name, (None, ""))
    if any(fnmatchcase(choice, pattern) for pattern in patterns.split()):
        return Meaning({}, notice, f" {value}")
    return None


def _read(name: str, value: object, kind: type) -> Any:
    if (converted := convert(value, kind)) is None:
        raise StartError(f"{flag(name)} must be {KINDS[kind]}, not {value!r}.")
    return converted


def _first_given(given: Given, *names: str) -> int | None:
    return next((_read(name, given[name], int) for name in names if given.get(name) is not None), None)


def _log_requests(enabled: bool, given: Given) -> Meaning:
    """vLLM logs a request's parameters, but not its prompt."""
    level = {} if "log_requests_level" in given or not enabled else {"log_requests_level": 1}
    return Meaning({"log_requests": enabled, **level})


def _generation_config(source: str, given: Given) -> Meaning:
    if source.lower() not in ("auto", "vllm"):
        raise StartError("--generation-config must be auto or vllm; give other values in --override-generation-config.")
    return Meaning({"sampling_defaults": "model" if source.lower() == "auto" else "openai"})


def _rope(_: object, given: Given) -> Meaning:
    kinds = {"rope_scaling": Mapping, "rope_theta": float}
    rope = {name: _read(name, given[name], kind) for name, kind in kinds.items() if given.get(name) is not None}
    return Meaning({"hf_overrides": rope})


def _structured_outputs(config: dict[str, Any], given: Given) -> Meaning:
    for key in config.keys() - {"backend", "reasoning_parser"}:
        if config[key]:
            raise StartError(f"--structured-outputs-config cannot set {key}; send a regex or an EBNF grammar instead.")
    parser = {"reasoning_parser": config["reasoning_parser"]} if config.get("reasoning_parser") else {}
    return Meaning(parser, NO_EFFECT if "backend" in config else None, ".backend")


def _speculative_config(config: dict[str, Any], given: Given) -> Meaning:
    for key, harmless in {"revision": "main", "subfolder": ""}.items():
        if config.get(key) not in (None, harmless):
            raise StartError(f"--speculative-config cannot set {key}; download the draft, and name its folder.")
    if config.get("rejection_sample_method") in ("synthetic", "fly"):
        raise StartError("--speculative-config cannot loosen rejection_sample_method; drafts never change the output.")
    model, steps = config.get("model"), config.get("num_speculative_tokens")
    method = str(config.get("method") or given.get("spec_method") or _guess_method(model or given.get("spec_model")))
    algorithm = "NEXTN" if method.lower().endswith("mtp") else _ALGORITHMS.get(method.lower())
    if algorithm is None:
        raise StartError(f"The speculative method {method!r} is not supported; use mtp, {', '.join(_ALGORITHMS)}.")
    settings = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": None if model in ("ngram", "[ngram]") else model,
        "speculative_num_steps": steps,
    }
    tuning = sorted(config.keys() - {"method", "model", "num_speculative_tokens"})
    return Meaning(settings, NO_EFFECT if tuning else None, f" ({', '.join(tuning)})")


def _guess_method(model: object) -> str:
    """As vLLM does, from the draft's name."""
    name = str(model or "mtp").lower()
    return next((method for method in ("eagle3", "eagle", "ngram", "mtp") if method in name), "draft_model")


def _spec_model(model: str, given: Given) -> Meaning:
    has_method = "speculative_config" in given or "speculative_algorithm" in given
    return (
        Meaning({"speculative_draft_model_path": model}) if has_method else _speculative_config({"model": model}, given)
    )


def _master(_: object, given: Given) -> Meaning:
    host = _read("master_addr", given.get("master_addr") or "127.0.0.1", str)
    return Meaning({"dist_init_addr": f"{host}:{_first_given(given, 'master_port') or 29501}"})


def _headless(enabled: bool, given: Given) -> Meaning:
    if enabled and not _first_given(given, "node_rank"):
        raise StartError("--headless is refused on node 0, which takes the requests; give the others a --node-rank.")
    return Meaning()


def _executor(backend: str, given: Given) -> Meaning:
    if backend.lower() not in ("mp", "uni", "ray"):
        raise StartError("--distributed-executor-backend is refused, because aserve starts its own ranks; use --tp.")
    if backend.lower() == "ray":
        return Meaning({}, "Run without Ray, so each further node needs --nnodes, --node-rank and --dist-init-addr")
    return Meaning()


def _expert_parallel_size(size: int, given: Given) -> Meaning:
    return Meaning({}, AS_TP if size > 1 else None)


def _data_parallel_size(size: int, given: Given) -> Meaning:
    """Beside one of two other flags, the "replicas" hold a single copy of the experts, and so are one TP group."""
    if size == 1:
        return Meaning()
    if convert(given.get("enable_dp_attention"), bool):  # SGLang counts these ranks within --tp.
        return Meaning({}, AS_TP)
    tp_size = _first_given(given, "tp_size", "tp", "tensor_parallel_size")
    if convert(given.get("enable_expert_parallel"), bool) and tp_size is None:
        return Meaning({"tp_size": size}, AS_TP)
    raise StartError(
        f"--dp-size {size} is refused, because aserve does not support data parallelism; start one server for each "
        f"replica behind a router, or use --tp {size * (tp_size or 1)} alone."
    )


def _image_limit(limits: object, given: Given) -> Meaning:
    """A JSON object by kind of media, or vLLM's older `image=2,video=0`. A limit may be an object with a `count`."""
    by_kind = convert(limits, Mapping)
    if by_kind is None:
        words = " ".join(map(str, limits)) if isinstance(limits, list | tuple) else str(limits)
        by_kind = dict(re.findall(r"(\w+)=(\w+)", words))
        if not by_kind:
            raise StartError(f'--limit-mm-per-prompt must be a JSON object such as {{"image": 4}}, not {limits!r}.')
    limit = by_kind.get("image")
    count = limit.get("count") if isinstance(limit, Mapping) else limit
    if count is not None and convert(count, int) == 0:
        return Meaning({"language_model_only": True})
    return Meaning({} if count is None else {"max_images_per_prompt": count})


def _as(setting: str, change: Callable[[Any], object] = lambda value: value) -> Callable[[Any, Given], Meaning]:
    return lambda value, given: Meaning({setting: change(value)})


_ALGORITHMS = {
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "draft_model": "STANDALONE",
    "ngram": "NGRAM",
    "ngram_gpu": "NGRAM",
    "suffix": "NGRAM",
}
TRANSLATIONS = {
    "max_model_len": Translation(None, _as("context_length", vllm_size)),
    "max_num_batched_tokens": Translation(None, _as("chunked_prefill_size", vllm_size)),
    "enable_prefix_caching": Translation(bool, _as("disable_radix_cache", lambda enabled: not enabled)),
    "async_scheduling": Translation(bool, _as("disable_overlap_schedule", lambda enabled: not enabled)),
    "enable_log_requests": Translation(bool, _log_requests),
    "is_embedding": Translation(bool, lambda wanted, _: Meaning({"runner": "pooling"} if wanted else {})),
    "generation_config": Translation(str, _generation_config),
    "rope_scaling": Translation(None, _rope),
    "rope_theta": Translation(None, _rope),
    "structured_outputs_config": Translation(Mapping, _structured_outputs),
    "speculative_config": Translation(Mapping, _speculative_config),
    "spec_method": Translation(str, lambda method, given: _speculative_config({"method": method}, given)),
    "spec_model": Translation(str, _spec_model),
    "spec_tokens": Translation(None, _as("speculative_num_steps")),
    **dict.fromkeys(("limit_mm_per_prompt", "limit_mm_data_per_request"), Translation(None, _image_limit)),
    **dict.fromkeys(("disable_multimodal", "language_only"), Translation(bool, _as("language_model_only"))),
    # SGLang counts the base model among these.
    **dict.fromkeys(
        ("max_device_loras", "max_loras_per_batch"), Translation(int, _as("max_loras", lambda slots: max(slots - 1, 1)))
    ),
    "master_addr": Translation(None, _master),
    "master_port": Translation(None, _master),
    "headless": Translation(bool, _headless),
    "distributed_timeout_seconds": Translation(None, _as("dist_timeout")),
    "distributed_executor_backend": Translation(str, _executor),
    **dict.fromkeys(("ep_size", "ep", "expert_parallel_size"), Translation(int, _expert_parallel_size)),
    **dict.fromkeys(("dp_size", "dp", "data_parallel_size"), Translation(int, _data_parallel_size)),
}
_RENAMED_CHOICES = {
    ("attention_backend", "triton_attn"): "triton",
    ("attention_backend", "triton_mla"): "triton",
    ("attention_backend", "flashinfer_mla"): "flashinfer",
    ("kv_cache_dtype", "bf16"): "bfloat16",
    ("load_format", "hf"): "auto",
    **{("model_impl", name): "native" for name in ("sglang", "vllm")},
    ("quantization", "w8a8_fp8"): "fp8",
    **{("quantization", f"modelopt_{kind}"): "modelopt" for kind in ("fp8", "fp4", "mxfp8", "mixed")},
    **{("quantization", name): "awq" for name in ("awq_marlin", "auto_awq")},
    **{("quantization", name): "gptq" for name in ("gptq_marlin", "auto_gptq")},
    ("tokenizer_mode", "hf"): "auto",
}
# The default takes their place.
_IGNORED_CHOICES = {
    "attention_backend": (
        NO_EFFECT,
        """
        fa3 fa4 *_attn *_attn_* *_mla *_mla_* flashmla* flashinfer_* *_flashinfer trtllm_* torch_native torch_sdpa
        flex_attention xformers aiter rocm_* wave intel_* hpc_ops dsa nsa
        """,
    ),
    "load_format": (FROM_CHECKPOINT, "fastsafetensors runai_streamer instanttensor layered npcache mistral"),
    "model_impl": (FROM_CHECKPOINT, "mindspore terratorch"),
    "tokenizer_mode": (FROM_CHECKPOINT, "mistral"),
}
