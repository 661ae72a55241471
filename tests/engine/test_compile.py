"""--enable-torch-compile. All engines here share one process, and so dynamo's and Inductor's state."""

import gc
import os
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import clear_caches

from aserve.engine.compile import CompiledDecoder
from aserve.engine.runner import ModelRunner
from aserve.engine.startup import start
from aserve.engine.startup.resolve import resolve_plan
from aserve.errors import StartError
from aserve.models.loader import BuildOptions, load_model
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.api.serving import serving
from tests.command import ROOT
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import assert_same
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import HTTP_SETTINGS, assert_serves_over_http
from tests.tiny import DEVICE, FAMILIES, GEMMA4_EDGE, HYBRIDS, save_tiny_model

# Dense and routed layers, linear and full attention, or heads of two sizes. A window alone makes no new kind.
KINDS = dict.fromkeys(["deepseek_v2", "deepseek_v3", *HYBRIDS, "gemma4_text", "gemma4_unified_text"], 2)
KINDS |= {"glm4_moe": 2, "glm4_moe_lite": 2, "nemotron_h": 4, "deepseek_v32": 2, "glm_moe_dsa": 2}


def graphs_so_far():
    return counters["stats"]["unique_graphs"]


def shrinking_batch(engine):
    """Decodes of five requests down to one."""
    prompts = random_prompts(1, 23, 24, 41, 72)
    return engine.run([engine.request(prompt, 4 + 3 * index) for index, prompt in enumerate(prompts)])


@pytest.fixture
def compiled_sizes(monkeypatch):
    sizes, call = set(), CompiledDecoder.__call__
    monkeypatch.setattr(CompiledDecoder, "__call__", lambda self, step: sizes.add(len(step.rows)) or call(self, step))
    return sizes


@pytest.mark.parametrize("family", FAMILIES)
async def test_family_compiles_once_for_each_kind_of_layer_and_never_under_load(tmp_path, family, compiled_sizes):
    model = save_tiny_model(tmp_path, family, num_hidden_layers=4)
    before, breaks = graphs_so_far(), counters["graph_break"].total()
    async with serving(tmp_path, enable_torch_compile=True, torch_compile_max_bs=4, **HTTP_SETTINGS) as client:
        assert graphs_so_far() - before == KINDS.get(family, 1)
        await assert_serves_over_http(client, model)
    assert graphs_so_far() - before == KINDS.get(family, 1)
    assert counters["graph_break"].total() == breaks
    assert compiled_sizes == ({1, 2, 3, 4} if DEVICE == "cpu" else {1, 2, 4})  # A GPU pads to its graphs' sizes.


@pytest.fixture
def compile_for_a_gpu(monkeypatch):
    """Returns Inductor's code. Compiling runs no kernel, so without a GPU dynamo only has to take its branches."""
    if DEVICE == "cpu":
        variables = torch._dynamo.variables
        monkeypatch.setattr(
            variables.TensorVariable, "method_attr_is_cuda", lambda *_: variables.ConstantVariable(True)
        )

    @torch.no_grad()
    def run(folder):
        sources = []
        monkeypatch.setattr(GraphLowering, "save_output_code", sources.append)
        checkpoint = open_checkpoint(str(folder))
        plan = resolve_plan(EngineSettings(model=str(folder), dtype="bfloat16", enable_torch_compile=True), checkpoint)
        model = load_model(checkpoint, BuildOptions(plan.limits.device, plan.dtype, plan.limits.context_length))
        runner = ModelRunner(plan, model)
        runner.allocate_cache(5)
        runner.compile_layers(lambda: None)
        return sources

    return run


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "gemma2",
        "minicpm3",
        "deepseek_v3",
        "qwen3_5_text",
        "gemma4_text",
        "gpt_oss",
        "granitemoehybrid",
        "minimax_m2",
    ],
)
def test_the_gpu_form_is_our_kernels_and_no_copy(tmp_path, family, compile_for_a_gpu):
    """Any copy of the cache or of the residual would be a kernel of Inductor's own."""
    save_tiny_model(tmp_path, family)
    sources = compile_for_a_gpu(tmp_path)
    assert len(sources) == KINDS.get(family, 1)
    for source in sources:
        code = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))
        operators = set(re.findall(r"torch\.ops\.aserve\.(\w+)", code))
        assert "triton_fused_linear" in operators and operators & {"attend", "gated_delta_op", "mamba_op"}
        assert not re.findall(r"(?<!aserve\.)\b\w*_fused\w*|extern_kernels\.\w+|torch\.ops\.aten\.\w+|\.copy_\(", code)


def test_per_layer_embeddings_and_shared_kv(tmp_path, compiled_sizes):
    model = save_tiny_model(
        tmp_path,
        "gemma4_text",
        **GEMMA4_EDGE | {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"]},
    )
    with Harness(tmp_path, enable_torch_compile=True) as engine:
        for reply in shrinking_batch(engine):
            assert_matches_oracle(model, reply)
    assert compiled_sizes


def test_an_engine_serves_on_while_another_compiles_and_the_host_changes_torch(tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=4)
    options = {"enable_torch_compile": True, "torch_compile_max_bs": 4}
    with Harness(tmp_path, **options) as first:
        replies = first.submit([first.request(prompt, 400) for prompt in random_prompts(5, 9)])
        with Harness(tmp_path, max_total_tokens=512, **options) as second:
            before, threads = graphs_so_far(), torch.get_num_threads()
            torch.set_num_threads(threads + 1)  # Dynamo guards on this.
            try:
                replies += shrinking_batch(second) + shrinking_batch(first)
            finally:
                torch.set_num_threads(threads)
        while any(reply.finish is None for reply in replies):
            first.next_event()
    assert graphs_so_far() == before
    for reply in replies:
        assert_matches_oracle(model, reply)


def test_closing_leaves_no_memory_no_process_and_no_setting(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, num_hidden_layers=4)
    weights = []

    def load(*args, **kwargs):
        model = load_model(*args, **kwargs)
        weights.append(weakref.ref(model.layers[0].self_attn.qkv_proj.matrix[0]))
        return model

    def process_state():
        children = {pid for task in Path("/proc/self/task").glob("*/children") for pid in task.read_text().split()}
        configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config)
        return children, [config.get_config_copy() for config in configs]

    monkeypatch.setattr(start, "load_model", load)
    before = process_state()
    gc.disable()
    try:
        with Harness(tmp_path, enable_torch_compile=True, torch_compile_max_bs=4) as engine:
            shrinking_batch(engine)
        assert weights[0]() is None
    finally:
        gc.enable()
    assert process_state() == before


def test_the_cache_is_hit_whatever_the_pool_and_named_if_damaged(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path)

    def start(cache, pool):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
        clear_caches()  # Those in memory, as in a new process.
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        with Harness(tmp_path, enable_torch_compile=True, max_total_tokens=pool) as engine:
            assert_matches_oracle(model, engine.generate(random_prompts(5))[0])
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache)
        return counters["aot_autograd"]["autograd_cache_hit"] - hits

    good, damaged = tmp_path / "good", tmp_path / "damaged"
    assert [start(good, 512), start(good, 1024)] == [0, 1]
    shutil.copytree(good, damaged)
    for path in [*damaged.rglob("*.py"), *damaged.rglob("*.main.so"), *damaged.glob("aotautograd/*/*")]:
        path.write_bytes(b"damaged (")
    for name, module in list(sys.modules.items()):
        if name.endswith(".kernel") and module.__file__.endswith(".main.so"):
            monkeypatch.delitem(sys.modules, name)
    if DEVICE == "cpu":  # Inductor replaces its other files by itself, but not its libraries.
        with pytest.raises(StartError, match=f"delete its cache in {damaged}"):
            start(damaged, 512)
        shutil.rmtree(damaged)
    assert start(damaged, 512) == 0


def test_relaunches_on_one_cache_meet_no_stale_graph(tmp_path):
    """Each launch differs from the first in one thing that a graph depends on, or that it could have depended on."""
    model = save_tiny_model(tmp_path, num_hidden_layers=1)
    drafting = {"speculative_algorithm": "NGRAM", "disable_speculative_backoff": True}
    options = {"device": "cpu", "enable_torch_compile": True, "torch_compile_max_bs": 2, **drafting}
    for launch in (
        Harness(tmp_path, speculative_num_steps=1, **options),
        Harness(tmp_path, speculative_num_steps=4, **options),
        Cluster(tmp_path, 2, speculative_num_steps=1, **options),
    ):
        with launch as engine:
            for reply in engine.generate(random_prompts(5, 9)):
                assert_matches_oracle(model, reply)
    with Harness(tmp_path, speculative_num_steps=1, dtype="bfloat16", **options) as engine:
        assert_matches_oracle(model, *engine.generate(random_prompts(5)), tolerance=0.05)


def test_simultaneous_launches_share_an_empty_cache(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, num_hidden_layers=1)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    script = """
import sys, torch._inductor.compile_fx, transformers
from tests.harness import Harness, assert_matches_oracle
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(flush=True)
sys.stdin.read()
with Harness(sys.argv[1], device="cpu", enable_torch_compile=True) as engine:
    assert_matches_oracle(model, *engine.generate([[5, 6, 7]]))
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    launches = [subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT, **pipes) for _ in range(2)]
    for launch in launches:  # Both have their imports behind them before either starts.
        launch.stdout.readline()
    for launch in launches:
        launch.stdin.close()
    for launch in launches:
        with launch:
            log = launch.stderr.read().decode()
        assert launch.returncode == 0, log


def test_an_8_bit_cache_compiled_equals_eager(tmp_path, compiled_sizes):
    save_tiny_model(tmp_path, num_hidden_layers=1)
    replies = []
    for compiled in (False, True):
        with Harness(tmp_path, kv_cache_dtype="fp8_e4m3", enable_torch_compile=compiled) as engine:
            replies.append(engine.generate(random_prompts(5, 9)))
    assert compiled_sizes
    assert_same(*replies)


def test_the_cpu_needs_a_compiler(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    refusal = pytest.raises(StartError, match=r"needs no-such-compiler.*drop the flag")
    with refusal, Harness(tmp_path, device="cpu", enable_torch_compile=True):
        pass
