"""Flags of SGLang and vLLM that aserve has no setting for. A setting of the same name takes precedence."""

from typing import NamedTuple

# These tune another server's speed or switch on what is always on here, so they are accepted with a notice.
IGNORED_SWITCHES = frozenset(
    """
    collect_tokens_histogram disable_fast_image_processor enable_request_time_stats_logging
    disable_cuda_graph_padding disable_custom_all_reduce disable_chunked_prefix_cache disable_log_requests
    disable_log_stats disable_outlines_disk_cache disable_piecewise_cuda_graph disable_shared_experts_fusion
    enable_auto_tool_choice enable_cache_report enable_chunked_prefill enable_dp_attention enable_dp_lm_head
    enable_flashinfer_allreduce_fusion enable_hierarchical_cache enable_metrics enable_mixed_chunk enable_nccl_nvls
    enable_p2p_check enable_piecewise_cuda_graph enable_prefix_caching enable_symm_mem enable_tokenizer_batch_encode
    enable_two_batch_overlap show_time_cost skip_server_warmup sleep_on_idle weight_loader_disable_mmap
    """.split()  # noqa: SIM905
)
IGNORED_VALUES = frozenset(
    """
    block_size cuda_graph_bs decode_attention_backend decode_log_interval nccl_port speculative_attention_mode
    gpu_memory_utilization grammar_backend hicache_ratio hicache_size log_level_http max_num_batched_tokens
    max_prefill_tokens model_loader_extra_config moe_runner_backend num_continuous_decode_steps
    prefill_attention_backend radix_eviction_policy sampling_backend schedule_conservativeness schedule_policy
    scheduler_recv_interval swap_space tokenizer_worker_num triton_attention_num_kv_splits uvicorn_log_level
    """.split()  # noqa: SIM905
)


class Unsupported(NamedTuple):
    feature: str
    names: tuple[str, ...]
    harmless: tuple[str, ...] = ()  # Values that ask for nothing.


# These would change the results or the deployment, so they stop the start.
UNSUPPORTED = (
    Unsupported("torchao (use --quantization)", ("torchao_config",)),
    Unsupported("data parallelism", ("dp_size", "dp", "data_parallel_size"), ("1",)),
    Unsupported("pipeline parallelism", ("pp_size", "pipeline_parallel_size"), ("1",)),
    Unsupported("expert parallelism", ("ep_size", "ep", "expert_parallel_size"), ("1",)),
    Unsupported("LoRA adapters", ("enable_lora", "lora_paths", "lora_modules", "max_loras_per_batch")),
    Unsupported("embedding models", ("is_embedding",)),
    Unsupported("images or audio", ("enable_multimodal",)),
    Unsupported("batch-invariant arithmetic", ("enable_deterministic_inference",)),
    Unsupported("overriding config.json", ("json_model_override_args", "hf_overrides"), ("{}",)),
    Unsupported("server-wide sampling parameters", ("preferred_sampling_params",), ("{}",)),
    Unsupported("custom logit processors", ("enable_custom_logit_processor",)),
    Unsupported("returning hidden states", ("enable_return_hidden_states",)),
    Unsupported("separate prefill and decode servers", ("disaggregation_mode",), ("null",)),
    Unsupported("offloading weights to the CPU", ("cpu_offload_gb",), ("0",)),
    Unsupported("this way of picking a GPU (use --device cuda:N)", ("base_gpu_id",), ("0",)),
    Unsupported("a download folder of its own (set HF_HOME)", ("download_dir",)),
    Unsupported("TLS (put a proxy in front)", ("ssl_keyfile", "ssl_certfile")),
)
REFUSED = {name: entry for entry in UNSUPPORTED for name in entry.names}
