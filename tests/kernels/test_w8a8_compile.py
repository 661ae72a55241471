"""The W8A8 kernels compile for chips with and without FP8, and fit their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline import CHIPS
from tests.models.checks import edit_config
from tests.models.quantized import LAYOUTS
from tests.tiny import save_tiny_model


@pytest.mark.parametrize(
    ("capability", "layout"),
    [
        (80, "compressed int8"),
        (90, "block fp8"),
        pytest.param(86, "block fp8", marks=pytest.mark.slow),
        pytest.param(90, "compressed int8", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile(tmp_path, capability, layout):
    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size"), 640)
    save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1, head_dim=128, **widths)
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, quantization_config=LAYOUTS[layout].config)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.offline", str(capability), str(tmp_path)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= {
        "_quantize",
        "_w8a8_gemv",
        "_w8a8_gemm",
        "_w8a8_grouped_gemm",
    }
    assert [kernel for kernel in kernels if kernel["shared"] > CHIPS[capability][1]] == []
