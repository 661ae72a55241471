"""FlashInfer against the torch back end. Libraries are built on first use, except the slow paged fa3."""

import itertools
from dataclasses import replace

import pytest
import torch
import triton

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import choose_backend
from aserve.attention.flashinfer.backend import FlashInferBackend
from aserve.attention.flashinfer.builds import Library, build_libraries, device_capability, runs_on
from aserve.attention.reference import TorchBackend
from aserve.attention.selfcheck import SelfCheck
from aserve.messages import LogprobParams
from aserve.scheduling.step import MAX_CHUNKS
from aserve.settings.engine import EngineSettings
from tests.harness import Harness, random_prompts
from tests.kernels.checks import assert_close
from tests.kernels.steps import make_step
from tests.models.shapes import save_true_shape
from tests.tiny import oracle_logprobs

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
PAGED = AttentionSpec(32, 8, 128, 128, torch.bfloat16, 128**-0.5)
LATENT = AttentionSpec(16, 1, 576, 512, torch.bfloat16, 192**-0.5, latent=True)
ASKED = EngineSettings(model="any", attention_backend="flashinfer")


@pytest.fixture(scope="module", autouse=True)
def libraries():
    limits = Limits(GPU, 16, 8, 512)
    choices = {spec: choose_backend(ASKED, spec, limits) for spec in (PAGED, LATENT)}
    if note := choices[PAGED].note:
        pytest.skip(note)
    build_libraries({one for spec, c in choices.items() for one in c.libraries(spec)}, [device_capability(GPU)])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    shapes = {"llama": {}, "deepseek_v2": {"first_k_dense_replace": 2}}  # No routing, which rounding can flip.
    folders = {family: tmp_path_factory.mktemp(family) for family in shapes}
    return {f: (folders[f], save_true_shape(folders[f], f, **shapes[f])) for f in shapes}


def skip_unless_fa3_is_built():
    if not Library.of(PAGED, "fa3").is_built(device_capability(GPU)):
        pytest.skip("fa3 is not built")


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("spec", [PAGED, LATENT], ids=["paged", "latent"])
def test_kernels_match_the_reference(spec, page_size):
    check = SelfCheck(spec, Limits(GPU, page_size, 8, 512), MAX_CHUNKS)
    choice = choose_backend(ASKED, spec, check.limits, faster_on_prompts=())
    assert check.fault(choice.create(spec, check.limits)) is None


@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("generation", ["fa2", "fa3"])
def test_latent_decodes_whose_lengths_the_host_only_bounds(heads, captured, generation):
    """Three requests verify drafts, after a step of which they accepted all, some and none."""
    if not runs_on(generation, device_capability(GPU)):
        pytest.skip(f"{generation} does not run on this GPU")
    build_libraries([Library.of(LATENT, generation)], [device_capability(GPU)])
    spec, firsts, counts = replace(LATENT, heads=heads), [1500, 17, 2], [4, 2, 3]
    positions = [first + draft for first, count in zip(firsts, counts, strict=True) for draft in range(count)]
    batch, queries, cache, limits = make_step(spec, decodes=positions, padding=3 * captured)
    cache.nan_to_num_()  # FlashInfer reads whole tiles.
    rows, rejected = [4] * 4 + [6] * 2 + [9] * 3, [0, 2, 3]
    batch.rows[:9] = torch.tensor(rows)
    layout = batch.layout
    layout.num_decodes, layout.rows, layout.counts = 3, [4, 6, 9], counts
    layout.starts = [first + extra for first, extra in zip(firsts, rejected, strict=True)]
    batch.captured = captured
    expected = TorchBackend(replace(spec, dtype=torch.float32), limits).bind(batch)(queries.float(), cache.float())
    backend = FlashInferBackend(spec, replace(limits, drafts=3), decodes=generation, chunks=None)
    backend.build_metadata(batch)
    assert batch.memo[backend]
    assert_close(backend.bind(batch)(queries, cache)[:9], expected[:9], spec.dtype)


def test_fa3_matches_the_reference():
    skip_unless_fa3_is_built()
    check = SelfCheck(PAGED, Limits(GPU, 16, 8, 512), MAX_CHUNKS)
    assert check.fault(FlashInferBackend(PAGED, check.limits, decodes=None, chunks="fa3")) is None


def logprob_errors(model, replies):
    errors = []
    for reply in replies:
        tokens = [*reply.request.prompt, *reply.tokens]
        expected = oracle_logprobs(model, tokens)
        errors += [
            s.logprob - expected[i, s.token].item() for i, s in enumerate([*reply.prefill.logprobs, *reply.logprobs])
        ]
    return torch.tensor(errors).abs()


def run_traffic(folder, model, **settings):
    """Prompts arrive in chunks beside decodes, and the batch shrinks through every graph size."""
    with Harness(folder, dtype="bfloat16", chunked_prefill_size=96, **settings) as engine:
        prompts = random_prompts(1, 15, 16, 17, 130, 300, 33)
        lengths = itertools.count(40, -5)
        replies = engine.run([engine.request(p, next(lengths), LogprobParams(prompt_start=0)) for p in prompts])
        assert all(reply.finish.reason == "length" for reply in replies)
        return engine.info.plan, logprob_errors(model, replies)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_backend": "flashinfer"}),
        ("llama", {"attention_backend": "flashinfer", "disable_cuda_graph": True}),
        ("llama", {"disable_prefill_cuda_graph": True}),
        ("deepseek_v2", {"enable_flashinfer_mla": True}),
        ("deepseek_v2", {"enable_flashinfer_mla": True, "disable_cuda_graph": True}),
    ],
    ids=["graphs", "eager", "auto", "latent-graphs", "latent-eager"],
)
def test_the_engine_is_as_exact_as_with_the_torch_back_end(models, family, settings):
    if "disable_prefill_cuda_graph" in settings:
        skip_unless_fa3_is_built()
    _, usual = run_traffic(*models[family], attention_backend="torch")
    plan, errors = run_traffic(*models[family], **settings)
    assert all("flashinfer" in layers["backend"] for layers in plan["attention"]), plan
    assert bool(plan["decode_graph_size"]) != ("disable_cuda_graph" in settings)
    assert errors.mean() <= 1.5 * usual.mean()
    assert errors.max() <= 3 * usual.max()


def test_nothing_compiles_when_decodes_meet_expanded_latent_prompts(models, monkeypatch):
    settings, compiled = {"enable_flashinfer_mla": True, "disable_prefill_cuda_graph": True}, []
    with Harness(models["deepseek_v2"][0], dtype="bfloat16", chunked_prefill_size=96, **settings) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
        replies = engine.generate(random_prompts(*[96] * 6), 12)
    assert {reply.finish.reason for reply in replies} == {"length"}
    assert not compiled
