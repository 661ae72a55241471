"""The flags of SGLang and vLLM that aserve has no setting for: which it accepts with a notice, and which it refuses.

A setting of the same name takes precedence, and so does an entry in `translations.py`. In the lists, `name=` takes
values, `*` stands for any text, and a refused `name=a|b` is accepted with these values, which ask for nothing.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

NO_EFFECT = "Accepted, but without effect in aserve"
AS_TP = "Run as tensor parallelism, which gives the same output"
FROM_CHECKPOINT = "Accepted, but aserve reads the checkpoint's files as transformers does"

_ACCEPTED = {
    NO_EFFECT: (
        # What is always on, or never was.
        """
        enable_auto_tool_choice enable_cache_report enable_chunked_prefill enable_metrics enable_mixed_chunk
        enable_prompt_tokens_details enable_reasoning enable_response_store enable_server_load_tracking
        disable_fastapi_docs enable_multimodal enable_offline_docs max_logprobs= sleep_on_idle
        allow_deprecated_quantization chat_template_content_format= fail_on_environ_validation skip_server_warmup
        warmups= enable_flash_late_interaction mlx_enable_sampling endpoint_plugin_stop_timeout=
        enable_request_id_headers disable_priority_preemption lora_strict_loading enable_sleep_mode
        enable_memory_saver enable_weights_cpu_backup enable_draft_weights_cpu_backup
        """
        # Kernels, graphs and compilers.
        """
        attention_config= decode_attention_backend= prefill_attention_backend= sampling_backend= grammar_backend=
        guided_decoding_backend= fp8_gemm_backend= fp4_gemm_backend= bf16_gemm_backend= moe_runner_backend=
        moe_backend= linear_backend= kernel_config= ir_op_priority= monokernel enable_nvidia_megakernel
        enable_amd_monokernel enable_lean_attention enable_fused_* enable_tf32_matmul use_fp64_gumbel
        triton_attention_*= flashinfer_mla_disable_ragged flashinfer_*= enable_flashinfer_autotune
        enable_flashinfer_allreduce_fusion disable_flashinfer_autotune disable_flashinfer_cutlass_moe_fp4_allgather
        enable_flashmla_prefill_token_packing prefill_kv_cache_dequant_dtype= disable_cascade_attn
        disable_shared_experts_fusion enforce_shared_experts_fusion enable_w4a4_mxfp4_megamoe moe_ascend_ops_config=
        lora_backend= max_lora_chunk_size= enable_lora_overlap_loading lora_eviction_policy=
        device_lora_eviction_policy= lora_drain_wait_threshold= lora_dtype=
        fully_sharded_loras lora_split_k_reduction= specialize_active_lora
        dsa_*= dsv4_*= enable_dsa_* enable_deepseek_v4_fp4_indexer enable_fp4_indexer enable_flashindexer
        indexer_kv_cache_dtype= qsa_indexer_dtype= sparse_indexer_topk_backend= enable_hisparse hisparse_config=
        hierarchical_sparse_attention_extra_config= enable_scattered_sconv
        mamba_*= enable_mamba_* max_mamba_cache_size= enable_int8_mamba_checkpoint int8_mamba_ckpt_size=
        linear_attn_*= gdn_prefill_backend= kda_*= enable_linear_replayssm* linear_replayssm_cache_len=
        use_replayssm replayssm_buffer_len= hybrid_cache_checkpoints_level=
        cuda_graph_bs= cuda_graph_*= context_bucket= cudagraph_capture_sizes= max_cudagraph_capture_size=
        max_seq_len_to_capture= disable_cuda_graph_padding disable_piecewise_cuda_graph enable_piecewise_cuda_graph
        piecewise_cuda_graph_*= enable_cudagraph_gc compilation_config= optimization_level= performance_mode=
        """
        # Scheduling and caches.
        """
        schedule_conservativeness= schedule_policy= shortest_prefill_aging_factor= uniboost_gamma=
        enable_uniboost_gamma_ada retraction_policy= scheduler_recv_interval= num_continuous_decode_steps=
        num_scheduler_steps= async_scheduling_depth= max_prefill_tokens= prefill_max_requests= enable_prefill_delayer
        prefill_delayer_*= prefill_decode_interval*= prefill_schedule_interval= enable_prefill_hold prefill_hold_*=
        min_free_slots_delay= enable_dynamic_chunking max_num_scheduled_tokens= max_num_partial_prefills=
        max_long_partial_prefills= long_prefill_token_threshold= long_prefill_token_threshold_adaptive
        scheduler_reserve_full_isl watermark= cache_aware_admission_*= block_size= c128_page_size= swap_space=
        radix_eviction_policy= radix_eviction_policy_config= radix_cache_backend= enable_session_radix_cache
        disable_chunked_prefix_cache prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit=
        strip_thinking_cache enable_page_major_kv_layout enable_unified_memory enable_extensible_kv_cache
        enable_cumem_allocator swa_bounded_replay swa_*= enable_*_swa_bounded_replay disable_hybrid_swa_memory
        disable_hybrid_kv_cache_manager kv_sharing_fast_prefill enable_hierarchical_cache enable_hicache
        hicache_ratio= hicache_size= hicache_*= kv_offloading_*=
        """
        # Drafts, which never change the output here.
        """
        speculative_accept_threshold_*= speculative_use_* speculative_adaptive speculative_adaptive_config=
        speculative_attention_mode= speculative_draft_attention_backend= speculative_draft_kv_cache_dtype=
        speculative_draft_load_format= speculative_draft_model_quantization= speculative_draft_sink_size=
        speculative_draft_window_size= speculative_dsa_topk_backend= speculative_enable_w4a4_mxfp4_megamoe
        speculative_moe_*= speculative_ngram_*= speculative_token_map= enable_multi_layer_eagle
        """
        # Communication between GPUs.
        """
        disable_custom_all_reduce enable_nccl_nvls enable_symm_mem enable_torch_symm_mem enable_mscclpp
        enable_p2p_check pre_warm_nccl nccl_port= boundary_reduction= enable_quant_communications
        enforce_disable_flashinfer_allreduce_fusion enable_aiter_allreduce_fusion enable_rocm_allreduce_fusion
        disable_aiter_* enable_two_batch_overlap enable_single_batch_overlap tbo_token_distribution_threshold=
        enable_dbo dbo_*= ubatch_size= enable_batch_sharded_sampling enable_shm_tensor_arena
        cpu_distributed_timeout_seconds= use_ray
        """
        # Loading, and the host's processes.
        """
        model_loader_extra_config= weight_loader_prefetch_num_threads= weight_loader_disable_mmap weight_loader_*
        safetensors_*= shuffle_safetensors_files ignore_patterns= use_tqdm_on_load release_weight_page_cache
        pt_load_map_location= startup_weight_load_mode= max_parallel_loading_workers= numa_bind numa_*=
        gc_*= tokenizer_backend= tokenizer_worker_num= detokenizer_worker_num= renderer_num_workers=
        api_server_count= enable_http_worker_reuseport disable_frontend_multiprocessing batch_notify_size=
        enable_tokenizer_batch_encode disable_tokenizer_batch_decode enable_dynamic_batch_tokenizer
        dynamic_batch_tokenizer_*= disable_outlines_disk_cache h11_*=
        """
        # What the other server logs and measures.
        """
        disable_log_requests disable_log_stats decode_log_interval= log_level_http= uvicorn_log_level=
        disable_uvicorn_access_log uvicorn_access_log_exclude_prefixes= disable_access_log_for_endpoints=
        log_error_stack log_schedule_decisions enable_logging_iteration_details aggregate_engine_logging
        enable_request_time_stats_logging show_time_cost collect_tokens_histogram enable_mfu_metrics
        enable_metrics_for_all_schedulers load_snapshot_publish_interval= bucket_*= prompt_tokens_buckets=
        generation_tokens_buckets= custom_histogram_buckets= show_hidden_metrics_for_version= kv_cache_metrics
        kv_cache_metrics_sample= cudagraph_metrics jit_monitor_mode= jit_monitor_verbose soft_watchdog_timeout=
        watchdog_config= trace_modules= collect_detailed_traces=
        """
    ),
    AS_TP: """
        enable_expert_parallel enable_ep_moe enable_ep_weight_filter all2all_*= moe_a2a_backend= deepep_*=
        fuseep_mode= enable_eplb eplb_*= ep_num_redundant_experts= ep_dispatch_algorithm= init_expert_location=
        expert_placement_strategy= enable_waterfill moe_dense_tp_size= moe_dp_size= moe_data_parallel_size=
        enable_dp_attention enable_dp_attention_local_control_broadcast attn_dp_size= attention_data_parallel_size=
        enable_dp_lm_head enable_tp_lm_head_all_to_all lm_head_vp_size= enable_attn_tp_input_scattered
        disable_attn_tp_gather enable_shared_experts_attn_tp shared_experts_*= enable_dense_mlp_attn_tp dwdp_size=
        dense_dwdp_size= enable_layernorm_sp layernorm_sp_min_tokens= enable_megamoe_for_layernorm_sp enable_hc_sp
        decode_context_parallel_size= dcp_replicate_q_proj dcp_q_replicate dcp_*= attn_cp_size=
        attention_context_parallel_size= enable_prefill_cp cp_*= enable_cp_decode_attn_tp enable_kv_cache_sharding
        """,
    "Accepted, but aserve processes images in one way, and no video or audio": """
        mm_enable_dp_encoder mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap mm_*= media_*= video_pruning_*=
        image_processor_backend= disable_fast_image_processor enable_broadcast_mm_inputs_process enable_prefix_mm_cache
        enable_mm_global_cache enable_token_space_processor enable_precise_embedding_interpolation
        trust_mm_content_hashes trust_request_mm_kwargs interleave_mm_strings skip_mm_profiling
        disable_chunked_mm_input encoder_cache_size= asr_*=
        """,
    "Accepted, but aserve reads local images only under --allowed-local-media-path": "allow_local_media_files",
    FROM_CHECKPOINT: "config_format= model_config_parser=",
}

# What aserve does not support, and what to do instead.
_REFUSED = {
    "torchao; use --quantization": "torchao_config",
    "this way of quantizing; use --quantization, or a quantized checkpoint": """
        quantization_config modelopt_* quantize_and_serve rl_quant_profile
        """,
    "scaling or mixing the KV cache's types; --kv-cache-dtype fp8 is unscaled, in every layer": """
        quantization_param_path calculate_kv_scales kv_cache_dtype_skip_layers
        """,
    "data parallelism; start one server for each replica behind a router, or use --tp": """
        data_parallel_* dp_supervisor_* dp_sync_interval disable_nccl_for_dp_synchronization load_balance_method=auto
        headless_client_handshake_address
        """,
    "pipeline parallelism; give --tp the number of all GPUs": "pp_size=1 pipeline_parallel_size=1 pp_*",
    "context parallelism; give --tp the number of all GPUs": "prefill_context_parallel_size=1",
    "ranks that come and go; restart with another --tp": """
        elastic_ep_* enable_elastic_* max_ep_size mooncake_ib_device enable_fault_tolerance fault_tolerance_config
        """,
    "this way of picking GPUs; use --device cuda:N or CUDA_VISIBLE_DEVICES": "base_gpu_id=0 gpu_id_step=1 device_ids",
    "this kind of LoRA adapter; merge the adapter into the model": "*lora*",
    "choosing a pooling by flag; the checkpoint's files decide it, and --runner pooling embeds with any model": """
        task=auto|generate convert=auto|none pooler_config disable_normalize_embedding
        """,
    "these ways of scoring; drop the flag, and /v1/score scores each item": "enable_mis prefill_only_disable_kv_cache",
    "a vision tower on a server of its own; drop the flag to run it beside the text model": """
        mm_encoder_only encoder_* enable_adaptive_dispatch_to_encoder ec_*
        """,
    "embeddings as input; send text or token ids": "enable_prompt_embeds enable_mm_embeds",
    "the models that it is for; drop the flag": """
        dllm_* diffusion_config engram_config enable_hi_engram hi_engram_config ple_offload_* inkling2_* cohere_*
        training_free_loop
        """,
    "this kind of draft; see --speculative-algorithm": """
        speculative_dflash_* speculative_dfly_* speculative_domino_* speculative_dspark_* decoupled_spec_*
        spec_trace_dir
        """,
    "a second revision; download it, and name its folder in --tokenizer-path or --speculative-draft-model-path": """
        tokenizer_revision=main code_revision=main speculative_draft_model_revision=main
        """,
    "this change to the model; use --hf-overrides": "hf_config_path decrypted_*config_file disable_sliding_window",
    "batch-invariant arithmetic; a request's seed fixes its random numbers": """
        enable_deterministic_inference rl_on_policy_target
        """,
    "a head in float32; use --dtype float32": "enable_fp32_lm_head",
    "other kinds of logprobs; they are taken after the temperature, and before top-k and top-p": "logprobs_mode",
    "custom logit processors; send logit_bias or a grammar": """
        enable_custom_logit_processor logits_processors logits_processor_pattern masked_token_ids enable_trace_replay
        """,
    "watermarks; drop the flag": "enable_watermark watermark_algorithm watermark_config",
    "returning a model's inner states; requests can ask for logprobs": """
        enable_return_* return_hidden_states_mode return_aux_hidden_state_layer_ids return_sampling_mask
        sampling_mask_max_tokens enable_prefill_weight_versions aux_output_config
        """,
    "this for all requests; send return_token_ids or return_tokens_as_token_ids": """
        return_input_ids return_output_ids return_tokens_as_token_ids
        """,
    "this for all requests; send stream_options.include_usage": """
        enable_force_include_usage stream_response_default_include_usage
        """,
    'this for all requests; send "strict": true in a tool': "tool_strict_level",
    "this for all requests; send no tools": "exclude_tools_when_tool_choice_none",
    "choosing a grammar's white space; send a regex or an EBNF grammar": """
        constrained_json_* guided_decoding_disable_*
        """,
    "this way of shaping prompts; use --chat-template or --default-chat-template-kwargs": """
        trust_request_chat_template hf_chat_template_name completion_template response_role=assistant
        reasoning_effort_map anthropic_disabled_thinking_effort=auto
        """,
    "this way of steering reasoning; use --reasoning-parser, and send thinking_token_budget": """
        reasoning_config enable_strict_thinking
        """,
    "parser plugins; use --tool-call-parser and --reasoning-parser": "tool_parser_plugin reasoning_parser_plugin",
    "plugins; mount aserve.create_app() in an application of your own": """
        middleware io_processor_plugin model_class_overrides worker_cls=auto worker_extension_cls scheduler_cls
        custom_weight_loader forward_hooks sidecar sidecar_args additional_config={}
        """,
    "tools that run on the server; let the client run them": "tool_server",
    "sessions or stored files; the prefix cache reuses earlier turns": "enable_streaming_session file_storage_path",
    "separate prefill and decode servers; run whole replicas": """
        disaggregation_mode=null disaggregation_* num_reserved_decode_tokens enable_pd_role_switch
        optimistic_prefill_attempts kv_transfer_config max_num_inflight_kv_loads max_async_kv_loads_per_step
        enable_prompt_token_ids enable_scale_out
        """,
    "these routes; use /generate, /tokenize and /model_info": "tokens_only enable_tokenizer_info_endpoint",
    "a KV cache outside the GPU; its own prefix cache is always on": """
        enable_lmcache lmcache_config_file enable_flexkv flexkv_config_file enable_unified_cache_external_linker
        unified_cache_external_linker_* enable_linker_mla_dedup
        """,
    "offloading weights to the CPU; use --quantization or --tp": """
        cpu_offload_gb=0 cpu_offload_params offload_* enable_paged_experts paged_experts_* kt_*
        """,
    "this kind of sleep, or snapshots; call /release_memory_occupation": """
        sleep_mode_* sleep_preserve_parameter_names enable_nccl_comm_suspend
        checkpoint_prepare_on_startup gated_launch_port
        """,
    "weights from another process; name a folder or a hub model": """
        remote_instance_* engine_info_bootstrap_port modelexpress_config model_share_config weight_transfer_config
        weight_cache_mode=off weight_cache_* checkpoint_engine_wait_weights_before_ready
        """,
    "verifying or deleting a checkpoint; use `hf cache verify` and `hf cache rm`": """
        model_checksum delete_ckpt_after_loading
        """,
    "a download folder of its own; set HF_HUB_CACHE": "download_dir",
    "a token on the command line; set HF_TOKEN": "hf_token",
    "sizing the KV pool in blocks; use --max-total-tokens": "num_gpu_blocks_override",
    "a second cap on the batch; use --max-running-requests": "max_running_requests_cap max_num_active_seqs",
    "this cap on the queue; use --max-queued-requests": "max_num_queued_reqs max_num_queued_tokens",
    "this cap on tokenizing; use --max-body-size": "max_tokenize_tokens",
    "preempting for a priority; priorities order only the queue": "priority_scheduling_preemption_threshold",
    "naming its traces by a flag; set OTEL_SERVICE_NAME": "otlp_service_name",
    "TLS or HTTP/2; put a proxy in front": "ssl_keyfile ssl_certfile ssl_* enable_ssl_refresh enable_http2 http2_*",
    "a root path; let the proxy strip it": "root_path fastapi_root_path",
    "gRPC or Unix sockets; it serves HTTP at --host and --port": "grpc grpc_* uds",
    "comments in idle streams; raise the proxy's read time-out": "sse_keep_alive_interval=0",
    "finer rules for web pages; --allowed-origins allows every method and header, without cookies": """
        allow_credentials allowed_methods=*|["*"] allowed_headers=*|["*"]
        """,
    "this field in replies; see /server_info and /metrics": """
        fingerprint_* enable_per_request_metrics per_request_spec_decode_metrics=none
        """,
    "this control of the log; use --log-level, --log-requests and --log-requests-level": """
        max_log_len enable_log_outputs enable_log_deltas log_requests_target=stdout logging_config log_config_file
        crash_dump_folder
        """,
    "other labels or outlets for metrics; scrape /metrics, and relabel there": """
        extra_metric_labels tokenizer_metrics_* export_metrics_to_file* enable_forward_pass_metrics
        forward_pass_metrics_* kv_events_config load_publish_endpoint
        """,
    "this profiler or probe; use `aserve bench latency` and --log-level debug": """
        profiler_config enable_layerwise_nvtx_* ray_workers_use_nsight enable_profile_cuda_graph debug_*
        enable_torch_compile_debug_mode msprobe_dump_config kv_canary* expert_distribution_recorder_*
        expert_balancedness_report_mode
        """,
}


class ForeignFlag(NamedTuple):
    pattern: str
    takes_values: bool
    notice: str | None = None  # The heading under which an accepted flag is listed.
    unsupported: str | None = None
    harmless: tuple[str, ...] = ()


def _flags() -> list[ForeignFlag]:
    found = []
    for notice, names in _ACCEPTED.items():
        found += [ForeignFlag(name.removesuffix("="), name.endswith("="), notice) for name in names.split()]
    for unsupported, names in _REFUSED.items():
        for name, _, harmless in (entry.partition("=") for entry in names.split()):
            found.append(ForeignFlag(name, True, None, unsupported, tuple(harmless.split("|")) if harmless else ()))
    return found


NAMED = {flag.pattern: flag for flag in _flags() if "*" not in flag.pattern}
_PATTERNS = [flag for flag in _flags() if "*" in flag.pattern]


def find_foreign(name: str) -> ForeignFlag | None:
    """A whole name outranks the patterns."""
    return NAMED.get(name) or next((flag for flag in _PATTERNS if fnmatchcase(name, flag.pattern)), None)
