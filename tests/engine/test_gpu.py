"""Whole models on the GPU's fast path, in bfloat16."""

import copy
import gc
import json

import pytest
import torch
import triton

from aserve.engine.kv_pool import allocate_pool
from aserve.engine.runner import ModelRunner
from aserve.engine.startup.memory import GIB
from aserve.errors import StartError
from aserve.messages import LogprobParams
from tests.harness import Harness, random_prompts
from tests.tiny import oracle_logprobs, save_tiny_model

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}
SETTINGS = {"dtype": "bfloat16", "max_running_requests": 48, "max_total_tokens": 16384, "chunked_prefill_size": 8500}


@pytest.fixture(scope="module", params=["llama", "qwen3"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = save_tiny_model(folder, request.param, max_position_embeddings=16384, initializer_range=0.04, **SHAPE)
    return folder, model.cuda()


def mixed_traffic(engine):
    """A batch that shrinks from 40 to one, with shared prefixes, and a prompt too long for any graph."""
    shared, long, *short = random_prompts(200, 9000, *range(1, 40))
    prompts = [long, *(shared + prompt for prompt in short[:20]), *short[20:]]
    return engine.run([engine.request(prompt, 2 + index) for index, prompt in enumerate(prompts)])


def errors(model, replies):
    """Of each generated token's logprob against float32: the engine's, and that of transformers in bfloat16."""
    narrow = copy.deepcopy(model).bfloat16()
    for name, buffer in model.named_buffers():  # transformers keeps the rotary frequencies in float32.
        owner, _, attribute = name.rpartition(".")
        setattr(narrow.get_submodule(owner), attribute, buffer)
    ours, theirs = [], []
    for reply in replies:
        tokens = [*reply.request.prompt, *reply.tokens]
        places = (torch.arange(len(reply.request.prompt) - 1, len(tokens) - 1), torch.tensor(reply.tokens))
        exact = oracle_logprobs(model, tokens)[places]
        ours.append(torch.tensor([score.logprob for score in reply.logprobs]) - exact)
        theirs.append(oracle_logprobs(narrow, tokens)[places] - exact)
    return torch.cat(ours).abs(), torch.cat(theirs).abs()


@pytest.mark.parametrize("graphs", [True, False])
def test_as_close_to_float32_as_transformers_in_bfloat16(checkpoint, graphs):
    folder, model = checkpoint
    with Harness(folder, disable_cuda_graph=not graphs, attention_backend="triton", **SETTINGS) as engine:
        ours, theirs = errors(model, mixed_traffic(engine))
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()


def test_graphs_equal_eager_steps_even_with_nan_in_free_memory(checkpoint, monkeypatch):
    folder, _ = checkpoint
    settings = {**SETTINGS, "dtype": "float32", "attention_backend": "triton"}
    with Harness(folder, disable_cuda_graph=True, **settings) as engine:
        eager = mixed_traffic(engine)

    caches = []

    def allocate_poisoned_pool(layout, layers, *rest):
        allocate_pool(layout, layers, *rest)
        caches[:] = [layer.cache.storage.fill_(torch.nan) for layer in layers]

    monkeypatch.setattr("aserve.engine.runner.allocate_pool", allocate_poisoned_pool)
    with Harness(folder, **settings) as engine:
        assert engine.info.plan["decode_graph_size"] == 48
        assert caches and all(cache[1:].isnan().all() for cache in caches)
        captured = mixed_traffic(engine)
        assert all(cache[1:].isfinite().any() for cache in caches)  # So these are the pages that it used.
    for expected, actual in zip(eager, captured, strict=True):
        assert actual.tokens == expected.tokens
        assert [s.logprob for s in actual.logprobs] == pytest.approx([s.logprob for s in expected.logprobs], abs=1e-4)


def test_no_kernel_compiles_once_traffic_flows(checkpoint, monkeypatch):
    compiled = []
    with Harness(checkpoint[0], **SETTINGS) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
        mixed_traffic(engine)
        for count in (1, 3, 17, 33):
            prompts = random_prompts(*range(2, 2 + count), seed=count)
            engine.generate(
                prompts, 3, temperature=0.7, top_p=0.9, presence_penalty=1.0, logprob_params=LogprobParams(2, (), 0)
            )
    assert not compiled


def test_closing_frees_the_memory(checkpoint):
    def reserved_after_a_run():
        with Harness(checkpoint[0], **{**SETTINGS, "max_total_tokens": 190_000}) as engine:
            engine.generate(random_prompts(5))
            during = torch.cuda.memory_reserved()
        return during, torch.cuda.memory_reserved()

    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    during, after = reserved_after_a_run()
    assert during - before > 350 << 20
    assert after - before < 64 << 20  # cuBLAS keeps a workspace for each stream.


def test_memory_that_runs_out_while_the_weights_load_is_one_sentence(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "llama", **SHAPE)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 1 << 19}))  # GiBs a layer.
    gc.collect()
    torch.cuda.empty_cache()
    # The driver still reports the card as free, as it does just before another process fills it.
    monkeypatch.setattr("torch.cuda.get_per_process_memory_fraction", lambda device: 1.0)
    allowed = torch.cuda.memory_reserved() + (512 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with (
            pytest.raises(StartError, match="ran out while loading the weights"),
            Harness(tmp_path, load_format="dummy", attention_backend="triton", **SETTINGS),
        ):
            pass
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("taken_gib", [10, -10])
def test_what_another_process_takes_or_returns_during_the_start_is_not_ours(tmp_path, monkeypatch, taken_gib):
    save_tiny_model(tmp_path, "llama", max_position_embeddings=16384, **SHAPE)
    allocate_cache, total = ModelRunner.allocate_cache, torch.cuda.mem_get_info()[1]

    def budget(change):
        gc.collect()
        torch.cuda.empty_cache()
        left_by_others = torch.cuda.memory_reserved() + 16 * GIB

        def driver(device=None):
            return left_by_others - torch.cuda.memory_reserved(), total

        def allocate_beside_a_neighbour(runner, pages):
            nonlocal left_by_others
            if not pages:  # Just before the largest step is measured.
                left_by_others -= change * GIB
            allocate_cache(runner, pages)

        monkeypatch.setattr(torch.cuda, "mem_get_info", driver)
        monkeypatch.setattr(ModelRunner, "allocate_cache", allocate_beside_a_neighbour)
        with Harness(tmp_path, attention_backend="triton", **SETTINGS) as engine:
            return engine.info.memory

    alone = budget(0)
    assert alone["steps"] > 0.25  # More than the constant for graphs.
    assert budget(taken_gib) == pytest.approx(alone | {"free": 16 - taken_gib}, abs=0.1)
