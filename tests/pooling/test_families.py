"""Every type and every pooling against sentence-transformers. With a GPU, the `gpu` cases run kernels and graphs."""

import asyncio
import json
from functools import partialmethod

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import aserve
from aserve.engine.in_flight import HostBuffers
from tests.api.serving import small
from tests.pooling.models import MODES, PAIR_TEMPLATE, WORDS, save_cross_encoder, save_embedder, save_model, texts

TEXTS = [*texts(1, 150, 7, 62, 63, 30, 2, 99), "a [PAD] b [SEP] c"]
QUERY = "w h y"
PLACES = [
    pytest.param({}, id="cpu"),
    pytest.param({"device": "cuda"}, id="graphs", marks=pytest.mark.gpu),
    pytest.param({"device": "cuda", "disable_cuda_graph": True}, id="eager", marks=pytest.mark.gpu),
]


def engine_for(folder, **settings):
    return aserve.Engine(folder, **small({"max_total_tokens": 4096, "max_running_requests": 8, **settings}))


async def scores_of(engine, documents=TEXTS, query=QUERY, **options):
    return [one.score for one in sorted(await engine.rerank(query, documents, **options), key=lambda one: one.index)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("family", "stages", "settings"),
    [
        ("bert", {"modes": MODES, "normalize": False}, {}),
        ("roberta", {"modes": ("cls",), "dense": True}, {}),
        ("xlm-roberta", {}, {"chunked_prefill_size": 160, "disable_overlap_schedule": True}),
        ("modernbert", {"modes": ("mean", "max"), "dense": True}, {}),
        ("qwen3", {"modes": ("lasttoken",)}, {"chunked_prefill_size": 48}),
        ("llama", {"modes": MODES, "normalize": False}, {"chunked_prefill_size": 48}),
    ],
)
async def test_embeddings_alone_and_in_mixed_batches(tmp_path, family, stages, settings, place):
    expected = save_embedder(tmp_path, family, **stages).encode(TEXTS)
    async with engine_for(tmp_path, **settings, **place) as engine:
        alone = [await engine.embed(text) for text in TEXTS]
        forward, backward = await asyncio.gather(engine.embed(TEXTS), engine.embed(TEXTS[::-1]))
    for vectors in (alone, forward, backward[::-1]):
        assert_allclose(vectors, expected, atol=1e-4)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "qwen3"])
async def test_cross_encoders_and_how_they_truncate(tmp_path, family, place):
    oracle = save_cross_encoder(tmp_path, family)
    async with engine_for(tmp_path, **place) as engine:
        assert_allclose(await scores_of(engine), oracle.predict([(QUERY, text) for text in TEXTS]), atol=1e-5)
        documents = texts(3, 100, 120, 121, 4000)
        for query in texts(3, 120, seed=1):
            scores = await scores_of(engine, documents, query, truncate_prompt_tokens=-1)
            assert_allclose(scores, oracle.predict([(query, text) for text in documents]), atol=1e-5)


@pytest.mark.parametrize("place", PLACES)
async def test_a_causal_model_reranks_by_yes_and_no(tmp_path, place):
    plain = save_model(tmp_path / "plain", "qwen3", transformers.AutoModelForCausalLM, PAIR_TEMPLATE)
    oracle = CrossEncoder(plain, device="cpu")
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [(QUERY, text) for text in TEXTS]
    as_in_vllm = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    for folder, overrides in ((tmp_path / "saved", None), (plain, as_in_vllm)):
        async with engine_for(folder, hf_overrides=overrides, **place) as engine:
            assert_allclose(await scores_of(engine), oracle.predict(pairs), atol=1e-5)
            assert_allclose(await scores_of(engine, instruction="b e"), oracle.predict(pairs, prompt="b e"), atol=1e-5)
            cut = await scores_of(engine, [TEXTS[1]], truncate_prompt_tokens=17)  # The template and the query take 7.
            assert_allclose(cut, oracle.predict([(QUERY, TEXTS[1][:19])]), atol=1e-5)
            cut = await scores_of(engine, [TEXTS[1]], truncate_prompt_tokens=17, truncation_side="left")
            assert_allclose(cut, oracle.predict([(QUERY, TEXTS[1][-19:])]), atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_full_steps_in_16_bits(tmp_path, family, dtype):
    many = texts(*range(1, 159), *[3] * 600)
    expected = save_embedder(tmp_path, family).encode(many)
    async with aserve.Engine(tmp_path, device="cuda", dtype=dtype, max_total_tokens=1 << 16) as engine:
        assert (await engine.embed(many) * expected).sum(axis=1).min() > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
async def test_every_step_is_one_graph_s_replay(tmp_path, family, monkeypatch):
    many = texts(*range(1, 159), *[3] * 600)
    expected = save_embedder(tmp_path, family).encode(many)
    steps, replays = [], []
    for owner, name, calls in ((HostBuffers, "mark_start", steps), (torch.cuda.CUDAGraph, "replay", replays)):
        monkeypatch.setattr(owner, name, partialmethod(counted, getattr(owner, name), calls))
    async with aserve.Engine(tmp_path, device="cuda", dtype="float32", max_total_tokens=1 << 16) as engine:
        steps.clear(), replays.clear()
        vectors = [await engine.embed(many[0]), *await engine.embed(many[1:])]
    assert 2 < len(steps) == len(replays) < 100
    assert_allclose(vectors, expected, atol=1e-4)


def counted(self, method, calls):
    calls.append(None)
    return method(self)


@pytest.mark.gpu
async def test_an_encoder_leaves_the_gpu_to_a_chat_model(tmp_path):
    expected = save_embedder(tmp_path / "embedder", "bert").encode(TEXTS)
    chat_model = save_model(tmp_path / "chat", "llama", transformers.AutoModelForCausalLM)
    options, before = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}, torch.cuda.memory_reserved()
    async with aserve.Engine(tmp_path / "embedder", device="cuda", dtype="float32") as embedder:
        assert torch.cuda.memory_reserved() - before < 1 << 29
        async with engine_for(chat_model, device="cuda") as llm:
            alone = await llm.generate(QUERY, **options)
            beside, *batches = await asyncio.gather(llm.generate(QUERY, **options), *map(embedder.embed, [TEXTS] * 20))
    assert beside.token_ids == alone.token_ids
    assert_allclose(batches, [expected] * 20, atol=1e-4)


async def test_older_files_and_a_masked_language_model(tmp_path):
    folder = save_model(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    kinds = {"": "Transformer", "pool": "Pooling"}
    stages = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": False}
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **flags}))
    (tmp_path / "modules.json").write_text(json.dumps(stages))
    (tmp_path / "sentence_roberta_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    shouted = [text.upper() for text in TEXTS]
    async with engine_for(folder, allow_auto_truncate=True) as engine:
        assert_allclose(
            await engine.embed(shouted), SentenceTransformer(folder, device="cpu").encode(shouted), atol=1e-4
        )


async def test_stored_prompts_dimensions_and_side_of_truncation(tmp_path):
    model = save_embedder(tmp_path, "bert")
    model.prompts, model.default_prompt_name, model.truncate_dim = {"query": "q ", "document": "d "}, "document", 20
    model.save(str(tmp_path), create_model_card=False)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation_side": "left"}))
    oracle, inputs = SentenceTransformer(str(tmp_path), device="cpu"), texts(4, 170, 3000)
    async with engine_for(tmp_path, allow_auto_truncate=True) as engine:
        assert_allclose(await engine.embed(inputs), oracle.encode(inputs), atol=1e-5)
        assert_allclose(await engine.embed(inputs, prompt_name="query"), oracle.encode_query(inputs), atol=1e-5)
        assert_allclose(await engine.embed(inputs, prompt_name=""), oracle.encode(inputs, prompt=""), atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
async def test_a_reranker_s_default_prompt(tmp_path, family):
    if family == "bert":
        oracle = save_cross_encoder(tmp_path / "plain", family)
    else:
        oracle = CrossEncoder(
            save_model(tmp_path / "plain", family, transformers.AutoModelForCausalLM, PAIR_TEMPLATE), device="cpu"
        )
    oracle.prompts, oracle.default_prompt_name = {"search": "f i n d "}, "search"
    oracle.save(str(tmp_path), create_model_card=False)
    async with engine_for(tmp_path) as engine:
        assert_allclose(
            await scores_of(engine, TEXTS[2:]), oracle.predict([(QUERY, text) for text in TEXTS[2:]]), atol=1e-5
        )


async def test_is_embedding_pools_a_chat_model_s_last_token(tmp_path):
    folder = save_model(tmp_path, "llama", transformers.AutoModelForCausalLM, tie_word_embeddings=False)
    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS, normalize_embeddings=True)
    async with engine_for(folder, is_embedding=True) as engine:
        assert_allclose(await engine.embed(np.array(TEXTS)), expected, atol=1e-4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    for family in ("bert", "qwen3"):
        save_embedder(root / family, family, dense=True)
    return root


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("bert", {"runner": "generate"}, "encoder, which cannot generate"),
        ("bert", {"chunked_prefill_size": 64}, "raise --chunked-prefill-size to 160"),
        ("bert", {"context_length": 163}, "exceeds the model's 162 positions"),
        ("bert", {"kv_cache_dtype": "fp8"}, "an encoder has no KV pool"),
        ("bert", {"quantization": "fp8"}, "only with float weights"),
        ("bert", {"hf_overrides": {"architectures": ["BertForTokenClassification"]}}, "a head that aserve does not"),
        ("qwen3", {"tp": 2}, "runs on one device"),
        ("qwen3", {"speculative_algorithm": "NGRAM"}, "has no decodes"),
    ],
)
async def test_refused_settings(folders, family, settings, cause):
    with pytest.raises(aserve.StartError, match=cause):
        await engine_for(folders / family, **settings).start()


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"is_decoder": false', '"is_decoder": true', "only as an encoder"),
        ("modules.json", ".Normalize", ".Router", "Router as stage 4"),
        ("modules.json", '"2_Dense"', '"../2_Dense"', "outside the checkpoint"),
        ("modules.json", '"path": ""', '"path": "0_Transformer"', "has the model in 0_Transformer"),
        ("config_sentence_transformers.json", 'prompt_name": null', 'prompt_name": "a"', "is none of the"),
        ("1_Pooling/config.json", '"mean"', '"median"', "asks for the pooling"),
        ("1_Pooling/config.json", "true", "false", "leaves the prompt out"),
        ("2_Dense/config.json", "64", '"many"', "2_Dense/config.json cannot be read"),
        ("2_Dense/config.json", "64", "65", "maps 65 values"),
    ],
)
async def test_refused_files(folders, file, old, new, cause):
    path = folders / "bert" / file
    stored = path.read_text()
    path.write_text(stored.replace(old, new))
    try:
        with pytest.raises(aserve.StartError, match=cause):
            await engine_for(folders / "bert").start()
    finally:
        path.write_text(stored)


async def test_a_decoder_that_attends_both_ways_is_not_served_causally(tmp_path):
    with pytest.raises(aserve.StartError, match="bidirectional attention"):
        await engine_for(save_model(tmp_path, "llama", is_causal=False), runner="pooling").start()


async def test_a_reward_model_skips_a_final_token_that_also_pads(tmp_path):
    oracle = save_cross_encoder(tmp_path, "llama", pad_token_id=WORDS.index("[SEP]"))
    pairs = [(QUERY, text) for text in TEXTS]
    oracle.model.config.pad_token_id = WORDS.index("[SEP]")
    async with engine_for(tmp_path) as engine:
        assert_allclose(await scores_of(engine), oracle.predict(pairs, batch_size=1), atol=1e-5)


async def test_an_input_that_overflows_fails_alone(tmp_path):
    oracle = save_embedder(tmp_path, "bert")
    weights = load_file(tmp_path / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][WORDS.index("yes")] = 3e38
    save_file(weights, tmp_path / "model.safetensors")
    async with engine_for(tmp_path) as engine:
        calls = [engine.embed(text) for text in (TEXTS[2], "a yes", TEXTS[3])]
        before, error, after = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(error, aserve.EngineError) and "not finite" in str(error)
    assert_allclose([before, after], oracle.encode(TEXTS[2:4]), atol=1e-4)
