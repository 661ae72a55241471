"""The kernels of quantized weights compile for chips with and without FP8, and fit their shared memory."""

import pytest

from tests.kernels.offline import compiled_kernels
from tests.models.checks import edit_config
from tests.models.packed import PACKED
from tests.models.quantized import LAYOUTS
from tests.tiny import save_tiny_model


def quantized_kernels(folder, capability, quantization_config):
    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size"), 640)
    save_tiny_model(folder, "qwen3_moe", num_hidden_layers=1, head_dim=128, **widths)
    (folder / "model.safetensors").unlink()
    edit_config(folder, quantization_config=quantization_config)
    return compiled_kernels(capability, folder)


@pytest.mark.parametrize(
    ("capability", "layout"), [(80, "compressed int8"), (90, "block fp8"), (86, "block fp8"), (90, "compressed int8")]
)
def test_w8a8(tmp_path, capability, layout):
    expected = {"_quantize", "_w8a8_gemv", "_w8a8_gemm", "_w8a8_grouped_gemm"}
    assert quantized_kernels(tmp_path, capability, LAYOUTS[layout].config) >= expected


@pytest.mark.parametrize(("capability", "layout"), [(80, "awq"), (90, "modelopt nvfp4")])
def test_weight_only(tmp_path, capability, layout):
    expected = {"_weight_only_grouped_gemm", "_widen", "_weight_only_gemm"}
    expected |= set() if "nvfp4" in layout else {"_weight_only_gemv"}  # Only integer codes have one.
    assert quantized_kernels(tmp_path, capability, PACKED[layout].config) >= expected
