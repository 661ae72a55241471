import asyncio

import openai
import pytest
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.api.serving import serving

pytestmark = [
    pytest.mark.hub,
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]

TEXTS = [
    "query: How many people live in Berlin?",
    "Berlin has about 3.7 million inhabitants, which makes it the largest city in Germany.",
    "  Überraschung: 東京, naïve café ☕\n",
    "",
    "The tide rises and the tide falls, and the boats in the harbour follow it. " * 14,
    "x",
]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
async def test_embedders(name, device):
    oracle = SentenceTransformer(name, device="cpu")
    async with (
        serving(name, device=device) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):

        async def embed(texts, **extra):
            return [
                one.embedding
                for one in (await client.embeddings.create(model=name, input=texts, extra_body=extra)).data
            ]

        alone = [(await embed(text))[0] for text in TEXTS]
        forward, backward = await asyncio.gather(embed(TEXTS), embed(TEXTS[::-1]))
        cut = await embed([TEXTS[4] * 9], truncate_prompt_tokens=-1)
        assert (await client.models.list()).data[0].max_model_len == oracle.max_seq_length
    for vectors in (alone, forward, backward[::-1]):
        assert_allclose(vectors, oracle.encode(TEXTS), atol=1e-4, rtol=0)
    assert_allclose(cut, oracle.encode([TEXTS[4] * 9]), atol=1e-4, rtol=0)


async def test_reranker(device):
    name, query, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", TEXTS[0], [*TEXTS[1:], TEXTS[4] * 9]
    expected = CrossEncoder(name, device="cpu").predict([(query, document) for document in documents])
    async with (
        serving(name, device=device, allow_auto_truncate=True) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):

        async def score(texts):
            ranked = await client.post("/rerank", body={"query": query, "documents": texts}, cast_to=object)
            return [one["score"] for one in sorted(ranked, key=lambda one: one["index"])]

        alone = [(await score([document]))[0] for document in documents]
        forward, backward = await asyncio.gather(score(documents), score(documents[::-1]))
    for scores in (alone, forward, backward[::-1]):
        assert_allclose(scores, expected, atol=1e-4, rtol=0)
