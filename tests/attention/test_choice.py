"""Which back end a GPU would get, and what the self-check notices. None of this needs a GPU."""

import sys
from dataclasses import replace

import pytest
import torch

from aserve.attention import choice
from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.flashinfer import builds
from aserve.attention.flashinfer.builds import Library
from aserve.attention.reference import TorchBackend
from aserve.attention.selfcheck import SelfCheck
from aserve.cli import main
from aserve.settings.engine import EngineSettings
from tests.tiny import save_tiny_model

GPU = Limits(torch.device("cuda", 0), 16, 8, 8192)
PAGED = AttentionSpec(8, 2, 128, 128, torch.bfloat16, 128**-0.5)
LATENT = AttentionSpec(16, 1, 576, 512, torch.bfloat16, 192**-0.5, latent=True)


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    """With FlashInfer and nvcc, but nothing built."""
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(builds.metadata, "version", lambda name: "1.0")
    monkeypatch.setattr("aserve.attention.flashinfer.backend.missing_package", lambda: None)
    monkeypatch.setattr(choice, "missing_tool", lambda: None)
    monkeypatch.setitem(sys.modules, "flashinfer", None)  # Choosing must not import it.


def pretend_built(spec, generation):
    folder = Library.of(spec, generation).folder(90) / "name"
    folder.mkdir(parents=True)
    (folder / "name.so").touch()


def chosen(spec, **settings):
    return str(choice.choose_backend(EngineSettings(model="any", **settings), spec, GPU))


def test_auto_takes_flashinfer_only_for_prompts_and_only_once_it_is_built(hopper):
    def auto(**settings):
        return str(choice.choose_backend(EngineSettings(model="any", **settings), PAGED, GPU, ["fa3"]))

    pretend_built(PAGED, "fa2")
    assert auto() == "triton"
    pretend_built(PAGED, "fa3")
    assert auto() == "triton+flashinfer (fa3 for prompts)"
    assert auto(disable_flashinfer=True) == auto(attention_backend="triton") == "triton"


def test_preferences(hopper):
    assert chosen(PAGED, attention_backend="flashinfer") == "flashinfer (fa2 for decodes, fa2 for prompts)"
    assert chosen(LATENT, enable_flashinfer_mla=True) == "triton+flashinfer (fa3 for decodes)"
    assert chosen(PAGED, enable_flashinfer_mla=True) == chosen(LATENT) == "triton"


def test_with_drafts_only_the_latent_kernel_serves_decodes(hopper):
    asked, drafting = EngineSettings(model="any", attention_backend="flashinfer"), replace(GPU, drafts=3)
    assert str(choice.choose_backend(asked, LATENT, drafting)) == "triton+flashinfer (fa3 for decodes)"
    assert str(choice.choose_backend(asked, PAGED, drafting)).startswith(
        "triton, not flashinfer, because it needs the lengths"
    )


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (replace(PAGED, head_dim=96, v_head_dim=96), "no kernel for head_dim 96"),
        (replace(LATENT, head_dim=288, v_head_dim=256), "not for 256+32"),
        (replace(PAGED, dtype=torch.float32), "no float32 kernels"),
    ],
)
def test_shapes_that_flashinfer_lacks_fall_to_triton(hopper, spec, cause):
    said = chosen(spec, attention_backend="flashinfer")
    assert said.startswith("triton, not flashinfer, because")
    assert cause in said


def test_nvcc_is_needed_only_until_the_library_is_built(hopper, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "missing_tool", builds.missing_tool)
    monkeypatch.setitem(sys.modules, "flashinfer_jit_cache", None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "needs nvcc" in chosen(PAGED, attention_backend="flashinfer")
    pretend_built(PAGED, "fa2")
    assert chosen(PAGED, attention_backend="flashinfer").startswith("flashinfer")


def test_build_kernels_without_a_gpu_says_what_it_has(hopper, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    save_tiny_model(tmp_path / "model", head_dim=128)
    command = ["build-kernels", "--model", str(tmp_path / "model")]
    assert main([*command, "--dtype=float32"]) == 0
    assert "no float32 kernels" in capsys.readouterr().out
    assert main(command) == 1  # A float32 checkpoint runs in bfloat16 on a GPU.
    assert "not installed (pip install flashinfer-python)" in capsys.readouterr().err
    for generation in ("fa2", "fa3"):
        pretend_built(PAGED, generation)
    assert main(command) == 0
    assert "built fa2-bfloat16-128" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mistake", "noticed"),
    [
        ({}, False),
        ({"window": 4095}, True),
        ({"window": 4097}, True),
        ({"softcap": None}, True),
        ({"scale": 0.1}, True),
    ],
    ids=str,
)
def test_the_self_check_tells_rounding_from_a_mistake(mistake, noticed):
    spec = replace(PAGED, window=4096, softcap=15.0)
    check = SelfCheck(spec, replace(GPU, device=torch.device("cpu")), chunk_slots=4)
    assert (check.fault(TorchBackend(replace(spec, **mistake), check.limits)) is not None) == noticed
