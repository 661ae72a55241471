import json

from examples.batch import continue_all
from examples.embedded_service import make_service
from examples.llm import QUESTIONS, ask_all
from examples.retrieval_service import make_service as make_retrieval_service
from examples.stream_client import stream_reply
from tests.api.models import STORY
from tests.api.serving import Client, hosting, serving_in_thread, small
from tests.pooling.models import save_cross_encoder, save_embedder, texts

pytest_plugins = ["tests.api.fixtures"]

TELLS_THE_STORY = {"chat_template": "{{ messages[0].content }}<story>"}


def test_stream_client(scripted_folder):
    with serving_in_thread(scripted_folder, api_key="key", **TELLS_THE_STORY) as url:
        assert "".join(stream_reply(url, "Hi", "key")) == STORY


async def test_embedded_service(scripted_folder):
    async with hosting(make_service(scripted_folder, **small(TELLS_THE_STORY))) as address, Client(address) as client:
        assert await client.json("/summary", "A text") == {"summary": STORY, "finish_reason": "stop"}
        assert await client.status("/summary", data=b"\xff") == 400
        assert await client.status("/llm/health") == 200


async def test_retrieval_service(scripted_folder, tmp_path):
    save_embedder(tmp_path / "embedder", "bert")
    oracle, documents = save_cross_encoder(tmp_path / "reranker", "bert"), texts(5, 9, 20, 3, 12)
    best = [documents[hit["corpus_id"]] for hit in oracle.rank("w h y", documents, top_k=3)]
    folders = tmp_path / "embedder", tmp_path / "reranker", scripted_folder
    async with (
        hosting(make_retrieval_service(*folders, **small(TELLS_THE_STORY))) as address,
        Client(address) as client,
    ):
        assert await client.status("/ask", data="w h y") == 409
        assert [await client.status("/documents", data=text) for text in [*documents, "a " * 200]] == [200] * 5 + [400]
        assert json.loads((await client.send("/ask", data="w h y"))[1]) == {"answer": STORY, "sources": best}
        assert await client.status("/embedder/v1/embeddings", {"input": "a"}) == 200


def test_llm(scripted_folder, capsys):
    ask_all(scripted_folder, **small(TELLS_THE_STORY))
    assert capsys.readouterr().out == "".join(f"{question}\n{STORY}\n\n" for question in QUESTIONS)


async def test_batch(scripted_folder, capsys):
    await continue_all(scripted_folder, ["<story>", "a" * 100, "<other>"], **small({"context_length": 128}))
    story, too_long, other = map(json.loads, capsys.readouterr().out.splitlines())
    assert (story["text"], other["text"]) == (STORY, "Bye")
    assert "maximum context length" in too_long["error"]
