"""The settings that the engine thread reads. None means that the engine chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aserve.errors import StartError
from aserve.settings.lora import StartAdapter, parse_adapter
from aserve.settings.option import option

MAX_DRAFTS = 16
FITTING_CONTEXT = -1  # --context-length auto.


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str = option("Checkpoint folder, or a name on the Hugging Face hub.", aliases=["model_path"])
    revision: str | None = option("Branch, tag or commit of a hub model.", None)
    hf_overrides: Mapping[str, Any] | None = option(
        "JSON object of entries that replace those of config.json.", None, aliases=["json_model_override_args"]
    )
    runner: str = option(
        "Whether the model generates text or pools its inputs into vectors and scores; auto follows the checkpoint.",
        "auto",
        choices=["auto", "generate", "pooling"],
    )
    model_impl: str = option(
        "Whose code runs the model; auto takes aserve's own if there is some, and else transformers' modules.",
        "auto",
        choices=["auto", "native", "transformers"],
    )
    trust_remote_code: bool = option(
        "Run the checkpoint's own tokenizer code, and its model code if transformers lacks the type.",
        False,
        aliases=["trust_remote"],
    )
    load_format: str = option(
        "Weight files to read; dummy draws random weights.", "auto", choices=["auto", "safetensors", "pt", "dummy"]
    )
    dtype: str = option(
        "Type of weights and activations; auto is 16 bits on a GPU, and float32 on the CPU.",
        "auto",
        choices=["auto", "bfloat16", "float16", "half", "float32", "float"],
    )
    quantization: str | None = option(
        "w8a8_int8 and fp8 convert a float checkpoint. A quantized one needs no flag, but may be named.",
        None,
        choices=[
            "w8a8_int8",
            "fp8",
            "compressed-tensors",
            "modelopt",
            "fbgemm_fp8",
            "mxfp8",
            "mxfp4",
            "awq",
            "gptq",
            "moe_wna16",
        ],
    )
    language_model_only: bool = option("Leave out the vision tower, and refuse images.", False)
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        "JSON object of entries that replace those of the image processor's config, such as max_pixels.", None
    )
    device: str = option("cuda, cuda:N or cpu; auto takes the GPU if there is one.", "auto")
    random_seed: int | None = option("Seeds dummy weights and requests without a seed.", None, aliases=["seed"])
    context_length: int | None = option(
        "Most tokens of prompt plus output (vLLM's --max-model-len); the model's by default, and auto for what fits.",
        None,
        minimum=2,
        auto=FITTING_CONTEXT,
    )

    mem_fraction_static: float | None = option(
        "Share of the free memory for weights plus KV pool; by default all that the measured peak leaves.",
        None,
        aliases=["mem_fraction"],
        minimum=0.0,
        maximum=1.0,
    )
    gpu_memory_utilization: float | None = option(
        "Share of the device's whole memory that weights, steps and KV pool may take together.",
        None,
        aliases=["device_memory_utilization"],
        minimum=0.001,
        maximum=1.0,
    )
    kv_cache_memory_bytes: int | None = option("Size of the KV pool on each GPU.", None, minimum=1)
    max_total_tokens: int | None = option(
        "Cap on the tokens that the KV pool holds in full-attention layers.", None, minimum=2
    )
    max_running_requests: int | None = option(
        "Most requests in one batch; 512 on a GPU with room for them, 64 on the CPU.",
        None,
        aliases=["max_num_seqs"],
        minimum=1,
    )
    chunked_prefill_size: int | None = option(
        "Most prompt tokens in one step; up to 8448 on a GPU (2048 beside decodes), 512 on the CPU. -1 never splits.",
        None,
        minimum=-1,
    )
    kv_cache_dtype: str = option(
        "Type of the KV pool: that of the activations, or 8 bits.",
        "auto",
        choices=["auto", "fp8_e4m3", "fp8", "bfloat16", "float16"],
    )
    page_size: int = option("Tokens in a page of the KV pool, a power of two. Prefixes match in pages.", 16, minimum=1)
    disable_radix_cache: bool = option("Never reuse the KV of an earlier prompt.", False)
    disable_overlap_schedule: bool = option("Finish each step before scheduling the next.", False)

    attention_backend: str = option("Attention kernels.", "auto", choices=["auto", "flashinfer", "triton", "torch"])
    disable_flashinfer: bool = option("Never use FlashInfer.", False)
    enable_flashinfer_mla: bool = option("Prefer FlashInfer for latent attention.", False)
    disable_cuda_graph: bool = option("Launch every kernel eagerly.", False, aliases=["enforce_eager"])
    disable_decode_cuda_graph: bool = option("Run decode steps eagerly.", False)
    disable_prefill_cuda_graph: bool = option("Run steps that hold prompt tokens eagerly.", False)
    cuda_graph_max_bs: int | None = option(
        "Largest decode batch with a graph; larger ones run eagerly.",
        None,
        aliases=["cuda_graph_max_bs_decode"],
        minimum=1,
    )
    enable_torch_compile: bool = option("Compile the model's layers with Inductor.", False)
    torch_compile_max_bs: int = option("Largest decode batch that runs compiled.", 32, minimum=1)

    speculative_algorithm: str | None = option(
        "Where drafts come from; without it there are none.",
        None,
        aliases=["speculative_algo"],
        choices=["EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM"],
    )
    speculative_draft_model_path: str | None = option(
        "The draft's folder or hub name.", None, aliases=["speculative_draft_model", "speculative_draft"]
    )
    speculative_num_steps: int | None = option(
        "Most drafts in a row; 3 by default.", None, minimum=1, maximum=MAX_DRAFTS
    )
    speculative_eagle_topk: int = option("Accepted, but drafts are always chains.", 1, minimum=1)
    speculative_num_draft_tokens: int | None = option(
        "Most tokens verified for a request in one step: the drafts plus one.", None, minimum=2, maximum=64
    )
    disable_speculative_backoff: bool = option("Draft in full even when few drafts are accepted.", False)

    enable_lora: bool = option("Make room for LoRA adapters, which can then be loaded while serving.", False)
    lora_paths: str | tuple[str, ...] | None = option(
        "Adapters to load at start, each as NAME=PATH. It implies --enable-lora.", None, aliases=["lora_modules"]
    )
    max_lora_rank: int | None = option(
        "Highest rank of an adapter; that of --lora-paths, and at least 16.", None, minimum=1, maximum=1024
    )
    lora_target_modules: tuple[str, ...] = option("The projections that adapters may change; all by default.", ())
    max_loras: int = option("Most adapters in one step, beside the base model.", 8, minimum=1, maximum=256)
    max_host_loras: int | None = option(
        "Most adapters that can be loaded at once.", None, aliases=["max_cpu_loras", "max_loaded_loras"], minimum=1
    )

    tp_size: int = option(
        "Ranks that share the model, over all nodes; each takes a GPU.",
        1,
        aliases=["tp", "tensor_parallel_size"],
        minimum=1,
        maximum=1024,
    )
    nnodes: int = option("Machines that the ranks are spread over.", 1, minimum=1)
    node_rank: int = option("This machine's number; node 0 takes the requests.", 0, minimum=0)
    dist_init_addr: str | None = option(
        "HOST:PORT at which node 0 awaits the others.", None, aliases=["nccl_init_addr"]
    )
    dist_timeout: float = option("Seconds within which all nodes must arrive, and then connect.", 600.0, minimum=0.001)
    watchdog_timeout: float = option("Seconds in one step after which the engine counts as dead.", 300.0, minimum=0.001)

    def __post_init__(self) -> None:
        if self.kv_cache_memory_bytes and self.mem_fraction_static is not None:
            raise StartError("--kv-cache-memory-bytes and --mem-fraction-static both size the KV pool; drop one.")
        if not self.has_lora and (self.max_lora_rank or self.lora_target_modules or self.max_host_loras):
            raise StartError("The flags that size LoRA adapters need --enable-lora or --lora-paths.")
        if len({adapter.name for adapter in self.start_adapters}) < len(self.start_adapters):
            raise StartError("--lora-paths gives two adapters the same name.")
        if self.tp_size % self.nnodes:
            raise StartError(
                f"--tp {self.tp_size} counts the ranks of all nodes, so it must divide by --nnodes {self.nnodes}."
            )
        if self.node_rank >= self.nnodes:
            raise StartError(f"--node-rank counts from 0, so it must be less than --nnodes {self.nnodes}.")
        if self.nnodes > 1 and self.rendezvous is None:
            raise StartError(
                "With several nodes, --dist-init-addr must be HOST:PORT, at which all of them reach node 0."
            )

    @property
    def has_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def start_adapters(self) -> list[StartAdapter]:
        paths = self.lora_paths or ()
        return list(map(parse_adapter, [paths] if isinstance(paths, str) else paths))

    @property
    def has_fp8_kv_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    @property
    def has_followers(self) -> bool:
        return self.tp_size > 1

    @property
    def ranks_per_node(self) -> int:
        return self.tp_size // self.nnodes

    @property
    def rendezvous(self) -> tuple[str, int] | None:
        """None for a single node, whose ranks meet on the loopback interface."""
        host, _, port = (self.dist_init_addr or "").removeprefix("tcp://").rpartition(":")
        host = host.strip("[]")
        usable = host not in ("", "0.0.0.0", "::") and port.isdecimal() and 0 < int(port) < 1 << 16
        return (host, int(port)) if usable and self.nnodes > 1 else None
