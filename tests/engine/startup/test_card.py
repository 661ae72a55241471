"""Defaults and budgets on cards of several sizes, and GPUs that cannot be used."""

import json
import logging
import os
import re
from types import SimpleNamespace

import pytest
import torch

from aserve.cli import main
from aserve.engine.startup.card import Card, find_device
from aserve.engine.startup.device import on_device
from aserve.engine.startup.memory import GIB, free_bytes
from aserve.engine.startup.resolve import resolve_plan
from aserve.errors import StartError
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from bench.shapes import SHAPES
from tests.harness import Harness, random_prompts
from tests.pooling.models import save_embedder
from tests.tiny import save_tiny_model

LLAMA = SHAPES["llama-3.1-8b"]
GEMMA_9B = SHAPES["gemma-2-2b"] | {
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)

    def check(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status, printed = main(["check", str(tmp_path), *flags.split()]), capsys.readouterr()
        if status:
            return printed.err
        patterns = {
            "requests": r"(\d+) running requests",
            "budget": r"(\d+) prompt tokens",
            "tokens": r"KV pool of (\d+) tokens",
            "free": r"of ([\d.]+) GiB free",
            "pool": r"([\d.]+) for a KV pool",
        }
        return SimpleNamespace(**{name: float(re.search(one, printed.out)[1]) for name, one in patterns.items()})

    return check


@pytest.mark.parametrize(
    ("config", "flags", "limits", "least_tokens"),
    [
        (LLAMA, "--card-memory 80", (512, 8448), 450_000),
        (LLAMA, "--card-memory 24GB", (128, 2048), 41_152),
        (LLAMA, "--card-memory 80 --gpu-memory-utilization 0.3", (256, 4096), 41_152),
        (LLAMA, "--card-memory 24 --max-num-seqs 300", (300, 2048), 30_000),
        (LLAMA, "--card-memory 24 --max-num-seqs 512 --chunked-prefill-size 8192", (512, 8192), 16_000),
        (LLAMA, "--card-memory 24 --tp 2", (512, 8448), 150_000),
        (GEMMA_9B, "--card-memory 24", (64, 1024), 8192),
        (SHAPES["qwen3-0.6b"], "--card-memory 24", (512, 8448), 150_000),
    ],
)
def test_the_limits_that_no_flag_sets_scale_with_the_card(check, config, flags, limits, least_tokens):
    plan = check(config, flags)
    assert (plan.requests, plan.budget) == limits
    assert plan.tokens >= least_tokens


def test_a_share_of_the_card_or_a_size_bounds_the_memory(check):
    assert check(LLAMA, "--card-memory 80 --gpu-memory-utilization 0.3").free == pytest.approx(0.3 * 78.8, abs=0.1)
    assert check(LLAMA, "--card-memory 80 --gpu-memory-utilization 1") == check(LLAMA, "--card-memory 80")
    assert check(LLAMA, "--card-memory 80 --kv-cache-memory-bytes 2G").tokens == 2 * GIB // (128 << 10) - 16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--card-memory 12", "The weights need 15.0 GiB"),
        ("--card-memory 80 --gpu-memory-utilization 0.1", "--gpu-memory-utilization allows 7.9 GiB; raise it"),
        ("--card-memory 80 --gpu-memory-utilization 0.2", "raise --gpu-memory-utilization"),
        ("--card-memory 24 --kv-cache-memory-bytes 9G", "--kv-cache-memory-bytes exceeds"),
        ("--card-memory 24 --card-capability 8.6 --kv-cache-dtype fp8", "8.6 has no 8-bit floats"),
        ("--card-memory 32 --card-capability 7.0", "older than the A100"),
        ("--card-memory 24 --device cpu", "contradicts --device cpu"),
        ("--card-memory lots", "not a positive number"),
    ],
)
def test_what_such_a_card_would_refuse(check, flags, cause):
    assert cause in check(LLAMA, flags)


def test_a_share_of_the_hosts_memory_bounds_the_pool_on_the_cpu(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    monkeypatch.setattr("aserve.engine.startup.resolve.host_bytes", lambda entry: 10 << 20)
    with Harness(tmp_path, device="cpu", gpu_memory_utilization=0.2) as engine:
        assert 1000 < engine.info.max_total_tokens < (1 << 20) // 512


def test_a_cap_on_the_allocator_counts_as_the_cards_size(monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (70 * GIB, 80 * GIB))
    monkeypatch.setattr("torch.cuda.get_per_process_memory_fraction", lambda device: 0.25)
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda device: 2 * GIB)
    assert free_bytes(torch.device("cuda", 0), 1) == 18 * GIB


@pytest.mark.gpu
def test_llama_8b_on_a_card_of_24_gb(tmp_path):
    """Two layers have the steps of the whole model and start in seconds. The cap leaves out the other layers' bytes."""
    layers, layer_bytes, size = 2, 436_224_000, int(22.8 * GIB)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
    torch.cuda.empty_cache()
    cap = size - (32 - layers) * layer_bytes + torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    defaults = dict.fromkeys(["max_total_tokens", "max_running_requests", "chunked_prefill_size"])
    try:
        with Harness(tmp_path, load_format="dummy", dtype="auto", disable_flashinfer=True, **defaults) as engine:
            assert engine.info.max_running_requests < 512
            assert engine.info.max_total_tokens * layers // 32 >= 41_152
            replies = engine.generate(random_prompts(9000, *[100] * 160), 8, presence_penalty=0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert {reply.finish.reason for reply in replies} == {"length"}


def test_an_old_driver_is_named(monkeypatch, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)  # It asks the driver's own library, which works.
    monkeypatch.setattr("torch.cuda.init", init)
    with caplog.at_level(logging.WARNING, "aserve"):
        assert find_device("auto", 0).type == "cpu"
    assert re.search(r"too old \(found version 12020\)\), so the model runs on the CPU", caplog.text)
    with pytest.raises(StartError, match=r"too old.*use --device cpu"):
        find_device("cuda", 0)
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_device("auto", 0).type == "cpu"
    assert not caplog.text


@pytest.mark.parametrize(("own", "expected"), [({}, "1"), ({"TRITON_DEFAULT_FP_FUSION": "0"}, "0")])
def test_triton_is_told_to_fuse_unless_the_user_says_otherwise(monkeypatch, own, expected):
    monkeypatch.setattr(os, "environ", dict(own))
    for name in ("set_device", "set_stream", "Stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
    with on_device(torch.device("cuda", 0)):
        assert os.environ["TRITON_DEFAULT_FP_FUSION"] == expected


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_pooling_models_largest_default_step_fits_a_graph(tmp_path, family):
    save_embedder(tmp_path, family)
    plan = resolve_plan(EngineSettings(model=str(tmp_path)), open_checkpoint(str(tmp_path)), card=Card.of_size(80, 9.0))
    assert plan.prefill_budget == plan.prefill_graph_size == 8192
