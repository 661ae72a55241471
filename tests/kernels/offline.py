"""Compiles every kernel that a model's steps launch, for a GPU that need not be there.

    python -m tests.kernels.offline 90 FOLDER...

The engine's own runner makes the launches, on tensors without memory. Each kernel's resources are printed as JSON.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

CHIPS = {80: (108, 166912), 86: (84, 101376), 90: (132, 232448)}  # SMs, shared bytes.
STEPS = [(1, 0), (32, 0), (50, 0), (100, 0), (200, 0), (300, 3000)]  # Decodes, prompt tokens.


def compile_instead_of_launching(capability):
    """Returns the dictionary that will collect the kernels."""
    num_sms, shared = CHIPS[capability]
    properties = {"multiprocessor_count": num_sms, "max_shared_mem": shared}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            utils=SimpleNamespace(get_device_properties=lambda index: properties),
        )
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    torch.Tensor.is_cuda = property(lambda self: True)
    return kernels


def launch_steps(folder):
    from aserve.attention.choice import BackendChoice
    from aserve.attention.triton import TritonBackend
    from aserve.checkpoint.tensors import stored_names
    from aserve.engine.runner import ModelRunner
    from aserve.engine.startup.resolve import resolve_plan
    from aserve.models.loader import BuildOptions, build_model
    from aserve.models.registry import open_checkpoint
    from aserve.settings.engine import EngineSettings

    checkpoint = open_checkpoint(folder)
    sizes = {"max_running_requests": 512, "chunked_prefill_size": 8192}
    plan = resolve_plan(EngineSettings(model=folder, device="cpu", dtype="bfloat16", **sizes), checkpoint)
    limits = replace(plan.limits, device=torch.device("meta"))
    plan = replace(plan, limits=limits, attention=dict.fromkeys(plan.attention, BackendChoice(TritonBackend)))
    options = BuildOptions(limits.device, plan.dtype, limits.context_length)
    runner = ModelRunner(plan, build_model(checkpoint.config, stored_names(checkpoint), options))
    runner._finish_step = lambda in_flight: None
    runner.allocate_cache(1)
    for step in STEPS:
        runner.dummy_run(*step)


def launch_the_rest(capability):
    """What plain steps lack: the kernels for drafts, an 8-bit cache, and what is particular to newer families."""
    from aserve.attention.base import AttentionSpec, Batch, ImageInputs, Limits
    from aserve.attention.triton import TritonBackend
    from aserve.kernels import ngram, penalties, verify
    from aserve.kernels.attention import indexer, mla_tail, rope, sparse_mla, varlen
    from aserve.kernels.gated_delta import state
    from aserve.kernels.gated_delta.mixer import gated_delta
    from aserve.kernels.group_norm import group_norm, mean_squares
    from aserve.kernels.layer_norm import triton_layer_norm
    from aserve.kernels.lora import triton_add_lora
    from aserve.kernels.mamba.mixer import mamba
    from aserve.kernels.mamba.state import MambaShape, MambaWeights
    from aserve.kernels.moe.experts import triton_fused_experts
    from aserve.kernels.moe.mxfp4 import triton_mxfp4_experts
    from aserve.kernels.recurrent.state import PagedState, StepIndices

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    row, table, real = empty(4), empty(4, 4), partial(empty, dtype=torch.bfloat16)
    verify.triton_place_drafts(row, row, row, table, row)
    verify.triton_accept(table, (table, table, row), (table, row, row, table, table))
    ngram.ngram_lookup(empty(4, 3), empty(4, 16), table, row, row)
    latents, floats = real(4, 1, 16, 576), empty(4, 128, dtype=torch.float32)
    step = {"page_table": table, "rows": row, "positions": row}
    mla_tail.attend_recent(
        real(4, 8, 512), lse=floats, seen=row, queries=real(4, 8, 576), keys=latents, scale=0.1, **step
    )

    wide = partial(empty, dtype=torch.float32)
    bitmasks = empty(4, 64, dtype=torch.uint8)
    penalty_state = penalties.PenaltyState(wide(4, 512), bitmasks, bitmasks, wide(4, 3), row)
    penalties.triton_apply_penalties(wide(4, 512), penalty_state, table, row)
    penalties.triton_record_tokens(penalty_state, table, table, row)
    weights = state.GatedDeltaWeights(wide(4, 8192), wide(32), wide(32), wide(128))
    paged, indices = (
        PagedState(wide(4, 1 << 14), empty(4, 4, 36), table),
        StepIndices(row, row, empty(65), row),
    )
    shape = state.GatedDeltaShape(16, 32, 128, 128, 4, max_drafts=3)
    options = {"eps": 0.1, "gate_activation": "silu", "max_chunks": 1, "use_triton": True}
    gated_delta(real(4, 12288), real(4, 64), weights, paged, indices, shape, **options)
    mamba_weights = MambaWeights(wide(4, 6144), wide(6144), wide(64), wide(64), wide(64), wide(2))
    mamba_shape = MambaShape(64, 8, 64, 128, 4, max_drafts=3)
    gated = mamba(real(4, 10304), mamba_weights, paged, indices, mamba_shape, max_chunks=1, use_triton=True)
    group_norm(gated, wide(4096), 512, 0.1, mean_squares(gated, 512), ranks=2)
    for tokens in (1, 64):
        x, experts = real(tokens, 2688), (real(130, 1856, 2688), real(130, 2688, 1856))
        triton_fused_experts(x, x, empty(tokens, 8), wide(tokens, 8), *experts, 2, "relu2", True, 1.0)
    matrices = [part for N in (5760, 2880) for part in (empty(32, N, 23, 32, dtype=torch.int16), empty(32, N, 23))]
    for tokens in (1, 2000):
        x = real(tokens, 2880)
        triton_mxfp4_experts(x, x, empty(tokens, 4), wide(tokens, 4), matrices, "swigluoai", True, 1.0, x, x)
    for tokens, activation in [(1, None), (32, "silu"), (700, None), (700, "silu")]:
        y, stacks = real(tokens, 1024), (real(2, 128, 4096), real(1024, 128), empty(16, 3))
        out, gate_up = (real(tokens, 512), y) if activation else (y, None)
        triton_add_lora(out, gate_up, real(tokens, 4096), *stacks, row, [512, 512], 16, activation, 1.0)
    widest = AttentionSpec(16, 2, 512, 512, torch.bfloat16, 1.0, sinks=True)
    batch = Batch(row, row, row, table[None], empty(65), table, 2, 1, True, None)
    TritonBackend(widest, Limits(row.device, 16, 4, 64)).bind(batch)(
        real(4, 16, 512), real(*widest.cache_shape(4, 16)), wide(16)
    )
    seeing = AttentionSpec(8, 4, 256, 256, torch.bfloat16, 0.1, window=32, bidirectional_images=True)
    cache, with_images = (
        real(*seeing.cache_shape(4, 16)),
        replace(batch, max_decodes=0, images=ImageInputs(row, row, row, None)),
    )
    for mrope_offsets in (None, empty(4, 64)):
        offsets = {"rope_offsets": row, "mrope_offsets": mrope_offsets}
        queries = rope.rope_and_cache(real(4, 16 * 256), cache, table, row, row, floats, wide(2, 256), 0.0, **offsets)
    TritonBackend(seeing, Limits(row.device, 16, 4, 64)).bind(with_images)(queries, cache)
    for head_dim, window in ((64, None), (32, 64)):
        varlen.triton_varlen_attention(real(512, 3, 12, head_dim), empty(257), window)
    triton_layer_norm(real(512, 768), real(768), real(768), 1e-12, real(512, 768))
    narrowest = torch.float8_e4m3fn if capability >= 89 else torch.bfloat16
    for heads, index_heads, dtype in ((128, 64, torch.bfloat16), (8, 32, narrowest)):
        index_cache, tables = empty(4, 1, 1, 16, 128, dtype=dtype), (empty(4, 512), row, row)
        rotated = indexer.indexer_rope_and_cache(
            real(4, index_heads, 128), real(4, 128), index_cache, *tables, wide(4, 64), heads == 8
        )
        selected = indexer.select_keys(rotated, real(4, index_heads), index_cache, *tables, 2048)
        sparse_mla.sparse_mla(real(4, heads, 576), empty(4, 1, 1, 16, 576, dtype=dtype), selected, *tables, 512, 0.1)
    if capability >= 89:
        spec = AttentionSpec(8, 2, 128, 128, torch.bfloat16, 0.1, fp8_kv_cache=True)
        cache = empty(*spec.cache_shape(4, 16), dtype=spec.cache_spec.dtype)
        queries = rope.rope_and_cache(real(4, 12 * 128), cache, table, row, row, floats, None, 0.0)
        TritonBackend(spec, Limits(row.device, 16, 4, 64)).bind(batch)(queries, cache)


def compiled_kernels(capability, *folders):
    """Runs this module in a process without the interpreter. Returns the kernels' names, if all fit the chip."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.offline", str(capability), *map(str, folders)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > CHIPS[capability][1]] == []
    return {kernel["name"] for kernel in kernels}


if __name__ == "__main__":
    compiled = compile_instead_of_launching(int(sys.argv[1]))
    for path in sys.argv[2:]:
        launch_steps(path)
    launch_the_rest(int(sys.argv[1]))
    for kernel in compiled.values():
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}))
