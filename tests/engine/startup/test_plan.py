"""The start-up plan, its fallbacks and refusals, and the commands that need no server."""

import json
import logging
import re

import pytest
import torch

from aserve.cli import main
from aserve.engine.startup.resolve import resolve_dtype
from aserve.errors import StartError
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import save_tiny_model


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_tiny_model(folder, "gemma2")


def test_the_plan_and_its_fallback_are_logged_before_weights_load(gemma, caplog):
    folder, model = gemma
    with caplog.at_level(logging.INFO, "aserve"), Harness(folder, attention_backend="flashinfer") as engine:
        assert_matches_oracle(model, engine.generate(random_prompts(30))[0])
    layers = json.loads(json.dumps(engine.info.plan))["attention"]
    assert ["window 24" in kind["layers"] for kind in layers] == [True, False]
    for kind in layers:
        assert kind["backend"] != "flashinfer"
        assert re.fullmatch("not flashinfer, because it (needs a GPU|has no float32 kernels)", kind["fallback"])
        assert caplog.text.index(kind["fallback"]) < caplog.text.index("Loading took")


@pytest.mark.parametrize("wish", [{"attention_backend": "flashinfer"}, {"enable_flashinfer_mla": True}])
def test_contradictory_flags_are_refused(gemma, wish):
    refusal = pytest.raises(StartError, match="contradicts --disable-flashinfer; drop one")
    with refusal, Harness(gemma[0], disable_flashinfer=True, **wish):
        pass


def test_a_back_end_with_wrong_numbers_is_replaced(gemma, monkeypatch, caplog):
    monkeypatch.setattr(
        "aserve.attention.triton.TritonBackend.bind",
        lambda self, batch: lambda queries, cache, sinks: torch.ones_like(queries),
    )
    folder, model = gemma
    with Harness(folder, attention_backend="triton") as engine:
        assert_matches_oracle(model, engine.generate(random_prompts(30))[0])
    assert {kind["backend"] for kind in engine.info.plan["attention"]} == {"torch"}
    assert engine.info.plan["decode_graph_size"] == 0
    assert "not triton, because its decodes differ from the reference" in caplog.text


def test_check_needs_only_the_config(gemma, tmp_path, capsys):
    (tmp_path / "config.json").write_bytes((gemma[0] / "config.json").read_bytes())
    assert main(["check", "--model", str(tmp_path), "--max-total-tokens", "256", "--dtype", "bfloat16"]) == 0
    printed = capsys.readouterr().out
    for fact in (
        "bfloat16 weights",
        "0.5 KiB of KV",
        "window 24, softcap 1.5",
        "KV pool of 256 tokens",
        "only a config",
    ):
        assert fact in printed


def test_check_refuses_weights_that_do_not_fit(gemma, tmp_path, capsys):
    config = json.loads((gemma[0] / "config.json").read_text()) | {"intermediate_size": 1 << 34}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["check", str(tmp_path)]) == 1
    assert "use a smaller model" in capsys.readouterr().err


def bench(folder, *flags):
    small = ["--max-running-requests=4", "--max-total-tokens=256", "--chunked-prefill-size=64", "--dtype=float32"]
    return main(["bench", "latency", "--model", str(folder), "--input-len=40", "--output-len=9", *small, *flags])


def test_bench_latency_prints_both_rates(gemma, capsys):
    assert bench(gemma[0], "--batch", "3") == 0
    rates = dict(re.findall(r"(\w+): +([\d.]+) tokens/s", capsys.readouterr().out))
    assert list(rates) == ["Prefill", "Decode", "Total"]
    assert all(float(rate) > 0 for rate in rates.values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch=0"], "not a positive whole number"),
        (["--batch=5"], "exceeds --max-running-requests"),
        (["--input-len=600"], "exceed the context"),
        (["--batch=4", "--input-len=60"], "exceed the KV pool"),
    ],
)
def test_bench_latency_refuses_a_batch_that_cannot_run_at_once(gemma, capsys, flags, cause):
    assert bench(gemma[0], *flags) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float16), ("gemma3_text", torch.bfloat16)])
def test_a_checkpoint_in_float16_runs_so_unless_its_family_overflows(tmp_path, family, dtype):
    save_tiny_model(tmp_path, family).half().save_pretrained(tmp_path)
    assert resolve_dtype(EngineSettings(model=str(tmp_path)), open_checkpoint(str(tmp_path)), on_gpu=True) == dtype
