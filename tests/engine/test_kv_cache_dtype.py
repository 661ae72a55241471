"""Keys and values stored as 8-bit floats."""

from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.engine.startup.memory import GIB, divide_memory
from aserve.engine.startup.resolve import resolve_plan
from aserve.kernels.attention.mla import reference_mla_rope_and_cache, triton_mla_rope_and_cache
from aserve.kernels.attention.rope import reference_rope_and_cache, triton_rope_and_cache
from aserve.messages import LogprobParams
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.harness import Harness, random_prompts
from tests.kernels.attention.test_attention import SMALL, TRUE
from tests.kernels.checks import assert_close, randn
from tests.kernels.steps import make_step
from tests.tiny import DEVICE, oracle_logprobs, save_tiny_model

FP8 = torch.float8_e4m3fn


class RoundingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.to(FP8).float(), values.to(FP8).float(), *args, **kwargs)


def scored(folder, **settings):
    """The tokens and logprobs of a prompt in two chunks, and of decodes after it."""
    with Harness(folder, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=40, **settings) as engine:
        (reply,) = engine.generate(random_prompts(50), 10, logprob_params=LogprobParams(prompt_start=0))
        assert all("8-bit cache" in layers["layers"] for layers in engine.info.plan["attention"])
        assert not any(layers["fallback"] for layers in engine.info.plan["attention"])
    logprobs = [score.logprob for score in (*reply.prefill.logprobs, *reply.logprobs)]
    return [*reply.request.prompt, *reply.tokens], torch.tensor(logprobs)


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
@torch.no_grad()
def test_logprobs_are_those_of_transformers_with_a_rounded_cache(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    tokens, logprobs = scored(tmp_path)
    places = (torch.arange(len(tokens) - 1), torch.tensor(tokens[1:]))
    rounded = model(torch.tensor([tokens]), past_key_values=RoundingCache()).logits[0].log_softmax(-1)[places]
    exact = oracle_logprobs(model, tokens)[places]
    # Now and then a value lies between two codes and rounds the other way, so only the means can be compared.
    assert (logprobs - rounded).abs().mean() < 0.1 * (exact - rounded).abs().mean()


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_pool_doubles(tmp_path, family):
    save_tiny_model(tmp_path, family, max_position_embeddings=1 << 20)

    def pages(kind):
        settings = EngineSettings(model=str(tmp_path), device="cpu", dtype="bfloat16", kv_cache_dtype=kind)
        return divide_memory(settings, resolve_plan(settings, open_checkpoint(str(tmp_path))), GIB, 0, 0).pages

    assert pages("fp8") == pages("fp8_e4m3") == pytest.approx(2 * pages("auto"), abs=2)


def check_attention(spec, **step):
    batch, queries, cache, limits = make_step(spec, **step)
    cache = cache.to(FP8)
    expected = TorchBackend(replace(spec, dtype=torch.float32), limits).bind(batch)(queries.float(), cache.float())
    actual = TritonBackend(replace(spec, fp8_kv_cache=True), limits).bind(batch)(queries, cache)
    assert_close(actual, expected, spec.dtype)


@pytest.mark.parametrize("name", ["grouped", "latent"])
def test_attention_kernels(name):
    check_attention(SMALL[name], decodes=[0, 70, 75], common_prefixes=[(1, 3, 64)], chunks=[(0, 5), (40, 9)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["32x8x128", "32x32x96", "8x4x256 window softcap", "latent 16x576", "latent 40x288"])
def test_attention_kernels_at_true_shapes(name):
    spec = replace(TRUE[name], dtype=torch.bfloat16)
    check_attention(spec, decodes=[3000])
    check_attention(spec, decodes=[0, 699, 700, 2100], common_prefixes=[(1, 4, 640)], chunks=[(0, 500), (650, 333)])


@pytest.mark.gpu  # The interpreter neither rounds to even nor saturates.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("latent", [False, True])
def test_writes_round_and_saturate(latent, dtype):
    integers = torch.arange(16, dtype=torch.int32, device=DEVICE)
    place = (torch.ones((1, 1), dtype=torch.int32, device=DEVICE), integers * 0, integers, randn(16, 32))
    if latent:
        inputs, norm_weight = (randn(16, 2, 64, dtype=dtype), randn(16, 96, dtype=dtype), None), randn(64, scale=300.0)
        stores, shape, rest = (
            (reference_mla_rope_and_cache, triton_mla_rope_and_cache),
            (1, 1, 16, 96),
            (norm_weight, 1e-6, True),
        )
    else:
        inputs = (randn(16, 4 * 64, dtype=dtype, scale=300.0),)
        stores, shape, rest = (reference_rope_and_cache, triton_rope_and_cache), (2, 1, 16, 64), (None, 0.0)
    expected, actual = (torch.zeros((2, *shape), dtype=FP8, device=DEVICE) for _ in stores)
    for store, cache in zip(stores, (expected, actual), strict=True):
        store(randn(16, 2, 64, dtype=dtype), *inputs, cache, *place, *rest)
    expected, actual = expected[1].float(), actual[1].float()
    assert actual.abs().max() == 448
    torch.testing.assert_close(actual, expected, rtol=1 / 8, atol=2**-9)  # The reference may round twice.
    assert (actual == expected).float().mean() > 0.9
