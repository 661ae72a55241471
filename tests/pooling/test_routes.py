import asyncio
import json
import subprocess
import sys
import threading

import numpy as np
import openai
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import aserve
from aserve.tokenization.pooling_inputs import InputEncoder
from tests.api.serving import Client, serving, serving_in_thread, small
from tests.pooling.models import LENGTH, WORDS, save_cross_encoder, save_embedder, save_model, texts

TEXTS = texts(4, 40, 1, 17)
QUERY = "w h y"
PAIRS = [(QUERY, text) for text in TEXTS]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("embedder", "reranker", "classifier")]
    oracles = [
        save_embedder(folders[0], "bert"),
        save_cross_encoder(folders[1], "bert"),
        save_cross_encoder(folders[2], "roberta", 3, id2label=dict(enumerate(["bad", "fair", "good"]))),
    ]
    with serving_in_thread(folders[0]) as a, serving_in_thread(folders[1]) as b, serving_in_thread(folders[2]) as c:
        yield list(zip((a, b, c), oracles, folders, strict=True))


def client_of(index):
    @pytest.fixture
    async def fixture(servers):
        url, oracle, folder = servers[index]
        async with Client(url) as client:
            client.oracle, client.folder = oracle, folder
            yield client

    return fixture


embedder, reranker, classifier = map(client_of, range(3))


async def test_embeddings_through_the_openai_client(embedder):
    expected = embedder.oracle.encode(TEXTS)
    ids = embedder.oracle.tokenizer(TEXTS).input_ids
    async with openai.AsyncOpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        for options in ({}, {"encoding_format": "float"}, {"input": ids}):  # By default it asks for base64.
            reply = await client.embeddings.create(**{"model": "any", "input": TEXTS, **options})
            assert_allclose([one.embedding for one in reply.data], expected, atol=1e-5)
            assert [one.index for one in reply.data] == [0, 1, 2, 3]
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        (short,) = (await client.embeddings.create(model="any", input=TEXTS[0], dimensions=8)).data
    assert_allclose(short.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


async def test_encode_gives_an_object_or_a_list(embedder):
    one, several = [await embedder.json("/encode", {"text": text}) for text in (TEXTS[0], TEXTS)]
    assert one["meta_info"]["prompt_tokens"] == 6
    assert_allclose([one["embedding"], several[3]["embedding"]], embedder.oracle.encode(TEXTS)[[0, 3]], atol=1e-5)
    assert (await embedder.json("/model_info"))["is_generation"] is False


async def test_a_long_input_is_cut_only_on_request(embedder):
    fitting, long = texts(LENGTH - 2, 50_000)
    assert await embedder.status("/v1/embeddings", {"input": fitting}) == 200
    assert "input[1] has at least 161" in await embedder.refusal("/v1/embeddings", {"input": ["a", fitting + " a"]})
    assert "truncate_prompt_tokens" in await embedder.refusal("/v1/embeddings", {"input": long})
    for limit, side, kept in ((-1, None, long), (12, None, long[:19]), (12, "left", long[-19:])):
        body = {"input": long, "truncate_prompt_tokens": limit, "truncation_side": side}
        reply = await embedder.json("/v1/embeddings", body)
        assert_allclose(reply["data"][0]["embedding"], embedder.oracle.encode(kept), atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "model": "any", "max_tokens": 1},
            "does not generate",
        ),
        ("/v1/responses", {"input": "a"}, "does not generate"),
        ("/generate", {"text": "a"}, "does not generate"),
        ("/v1/classify", {"input": "a"}, "use /v1/embeddings"),
        ("/v1/embeddings", {}, "input is required"),
        ("/v1/embeddings", {"input": []}, "is empty"),
        ("/v1/embeddings", {"input": ["a", None]}, "input must be"),
        ("/v1/embeddings", {"input": [999]}, "Each token id"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions must be at most 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format must be"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize cannot be false"),
        ("/v1/embeddings", {"input": "a", "stream": True}, "stream is refused"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room for any text"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "title"}, "one of this model's prompts"),
        ("/v1/embeddings", {"input": [3], "prompt_name": "query"}, "beside token ids"),
        ("/v1/embeddings", {"input": "a", "instruction": "b"}, "put it before the text"),
        ("/v1/embeddings", {"input": " " * 200_000}, "hardly any tokens"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents must be"),
        ("/v1/rerank", {"query": "a", "documents": ["a", 3]}, "documents must be"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "instruct": "b"}, "no chat template for pairs"),
        ("/v1/rerank", {"query": "a", "documents": ["b", "b", "b", "c " * LENGTH]}, "but documents[3] has at least"),
        ("/v1/rerank", {"query": "c " * LENGTH, "documents": ["a", "b"]}, "but query has at least"),
        ("/v1/rerank", {"query": "a", "documents": [str(index) for index in range(4096)]}, "4097 distinct texts"),
        ("/v1/score", {"text_1": ["a", "c " * LENGTH], "text_2": ["a", "b"]}, "but text_1[1] has at least"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "as many as text_2"),
        ("/encode", {"text": "a", "input_ids": [3]}, "send one of them"),
    ],
)
async def test_refusals(embedder, path, body, cause):
    assert cause in await embedder.refusal(path, body)


async def test_each_rerank_route_has_its_own_shape(reranker):
    scores = reranker.oracle.predict(PAIRS)
    best = [(index, pytest.approx(scores[index], abs=1e-5), TEXTS[index]) for index in np.argsort(-scores)]
    body = {"query": QUERY, "documents": TEXTS}
    assert [(one["index"], one["score"], one["document"]) for one in await reranker.json("/v1/rerank", body)] == best
    for path in ("/rerank", "/v2/rerank"):
        reply = await reranker.json(path, {**body, "documents": [{"text": text} for text in TEXTS], "top_n": 2})
        assert [(one["index"], one["relevance_score"], one["document"]["text"]) for one in reply["results"]] == best[:2]
    assert (await reranker.json("/v1/rerank", {**body, "return_documents": False}))[0].keys() == {"score", "index"}
    assert "use /v1/rerank" in await reranker.refusal("/v1/embeddings", {"input": "a"})


async def test_pairs_are_scored_by_a_cross_encoder_or_by_cosines(reranker, embedder):
    cosines = embedder.oracle.encode(TEXTS) @ embedder.oracle.encode(QUERY)
    for client, expected in ((reranker, reranker.oracle.predict(PAIRS)), (embedder, cosines)):
        for body in ({"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * 4, "documents": TEXTS}):
            assert_allclose(
                [one["score"] for one in (await client.json("/v1/score", body))["data"]], expected, atol=1e-5
            )


async def test_cosines_are_those_of_the_dimensions_asked_for(embedder):
    query, *documents = embedder.oracle.encode([QUERY, *TEXTS], truncate_dim=8, normalize_embeddings=True)
    reply = await embedder.json("/v1/score", {"text_1": QUERY, "text_2": TEXTS, "dimensions": 8})
    assert_allclose([one["score"] for one in reply["data"]], documents @ query, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/classify", {"input": "a", "normalize": True}),
        ("/encode", {"text": "a", "normalize": True}),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "dimensions": 1}),
    ],
)
async def test_scores_take_no_options_of_embeddings(reranker, path, body):
    assert "gives scores and no embeddings" in await reranker.refusal(path, body)


async def test_classify(classifier):
    oracle = classifier.oracle
    logits = oracle.model(**oracle.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    data = (await classifier.json("/v1/classify", {"input": TEXTS}))["data"]
    assert_allclose([one["probs"] for one in data], logits.softmax(-1), atol=1e-5)
    assert [one["label"] for one in data] == [["bad", "fair", "good"][best] for best in logits.argmax(-1)]
    assert_allclose((await classifier.json("/encode", {"text": TEXTS[0]}))["embedding"], logits[0], atol=1e-5)
    assert_allclose((await classifier.json("/v1/score", {"query": "", "items": TEXTS}))["scores"], logits, atol=1e-5)
    assert "has 3 labels" in await classifier.refusal("/v1/rerank", {"query": "a", "documents": ["a"]})


async def test_a_generating_model_scores_label_tokens_and_does_not_embed(tmp_path):
    folder = save_model(tmp_path, "llama", transformers.AutoModelForCausalLM)
    model, labels = transformers.AutoModelForCausalLM.from_pretrained(folder), [WORDS.index("yes"), WORDS.index("no")]
    probs = model(torch.tensor([[7, 8, 9], [7, 8, 10]])).logits[:, -1].detach().softmax(-1)[:, labels]
    body = {"query": [7, 8], "items": [[9], [10]], "label_token_ids": labels}
    async with serving(folder, max_total_tokens=1024) as client:
        assert_allclose((await client.json("/v1/score", body))["scores"], probs, atol=1e-5)
        reply = await client.json("/v1/score", {**body, "apply_softmax": True})
        assert_allclose(reply["scores"], probs / probs.sum(-1, keepdim=True), atol=1e-5)
        reply = await client.json("/v1/score", {**body, "query": [9], "items": [[7, 8]], "item_first": True})
        assert_allclose(reply["scores"], probs[:1], atol=1e-5)
        assert "--runner pooling" in await client.refusal("/v1/embeddings", {"input": "a"})


@pytest.mark.parametrize(("mode", "cached_tokens"), [("lasttoken", 96), ("mean", 0)])
async def test_a_decoder_reuses_a_prefix_where_its_pooling_allows(tmp_path, mode, cached_tokens):
    oracle, (text,) = save_embedder(tmp_path, "qwen3", (mode,)), texts(100)
    async with serving(tmp_path, max_total_tokens=1024) as client:
        await client.json("/encode", {"text": text})
        reply = await client.json("/encode", {"text": text + " a"})
    assert reply["meta_info"]["cached_tokens"] == cached_tokens
    assert_allclose(reply["embedding"], oracle.encode(text + " a"), atol=1e-5)


async def test_a_request_that_times_out_harms_no_other(embedder):
    many = {"input": texts(*[150] * 2000), "timeout": 0.001}
    status, reply = await asyncio.gather(
        embedder.status("/v1/embeddings", many), embedder.json("/v1/embeddings", {"input": TEXTS})
    )
    assert status == 504
    assert_allclose([one["embedding"] for one in reply["data"]], embedder.oracle.encode(TEXTS), atol=1e-5)


async def test_python_takes_each_prompt_s_ids_in_any_sequence(embedder):
    ids = embedder.oracle.tokenizer(TEXTS).input_ids
    async with aserve.Engine(embedder.folder, **small({})) as engine:
        vectors = await engine.embed([np.array(ids[0]), torch.tensor(ids[1]), tuple(ids[2]), iter(ids[3])])
    assert_allclose(vectors, embedder.oracle.encode(TEXTS), atol=1e-5)


async def test_a_query_does_not_wait_while_large_calls_are_tokenized(embedder, monkeypatch):
    encode, may_go_on = InputEncoder.encode, threading.Event()

    def slow_for_batches(self, inputs):
        if len(inputs) > 1:
            may_go_on.wait()
        return encode(self, inputs)

    monkeypatch.setattr(InputEncoder, "encode", slow_for_batches)
    async with aserve.Engine(embedder.folder, **small({})) as engine:
        large = asyncio.gather(*(engine.embed(["a" * 4000] * 20) for _ in range(8)))
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(engine.embed(QUERY), 10)
        finally:
            may_go_on.set()
            await large


async def test_python_refuses_an_unknown_option(embedder):
    async with aserve.Engine(embedder.folder, **small({})) as engine:
        with pytest.raises(aserve.RequestError, match="dimension is not a known parameter"):
            await engine.embed("a", dimension=3)
        with pytest.raises(aserve.RequestError, match="does not generate"):
            await engine.generate("a")


def test_check_and_the_batch_command(servers, tmp_path):
    _, oracle, folder = servers[0]
    flags, source, target = ["--model", folder, "--device", "cpu"], tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    assert "no KV pool" in run("check", *flags)
    lines = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in TEXTS]
    source.write_text("\n".join(map(json.dumps, lines)))
    run("run-batch", *flags, "-i", source, "-o", target)
    replies = [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]
    assert_allclose([reply["data"][0]["embedding"] for reply in replies], oracle.encode(TEXTS), atol=1e-5)


def run(*arguments):
    command = [sys.executable, "-m", "aserve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
