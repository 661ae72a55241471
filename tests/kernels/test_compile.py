"""Every kernel that serving launches compiles for both GPU generations, and fits their shared memory."""

import pytest

from tests.kernels.offline import compiled_kernels
from tests.models.shapes import save_true_shape

EXPECTED = {
    "_decode_split_kv",
    "_prefill_attention",
    "_varlen_attention",
    "_layer_norm",
    "_gemv",
    "_gemm",
    "_mla_rope_and_cache",
    "_grouped_gemm",
    "_select_experts",
    "_sample_rows",
    "_accept",
    "_ngram_lookup",
    "_attend_recent",
    "_indexer_rope_and_cache",
    "_score_keys",
    "_select_top_k",
    "_sparse_mla",
    "_merge_splits",
    "_merge_sparse_splits",
    "_gated_delta_decode",
    "_scan",
    "_mamba_decode",
    "_mamba_scan",
    "_group_norm",
    "_mxfp4_grouped_gemm",
    "_shrink_gemv",
    "_shrink_gemm",
    "_expand",
}


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(tmp_path, capability):
    folders = [tmp_path / family for family in ("qwen3", "gemma2", "deepseek_v2")]
    for folder in folders:
        save_true_shape(folder, folder.name)
    compiled = compiled_kernels(capability, *folders)
    assert compiled >= EXPECTED
    for name in ("_hopper_prefill_attention", "_hopper_gated_gemm"):
        assert (name in compiled) == (capability == 90)
