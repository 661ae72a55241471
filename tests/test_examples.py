import json

from examples.batch import continue_all
from examples.embedded_service import make_service
from examples.llm import QUESTIONS, ask_all
from examples.stream_client import stream_reply
from tests.api.models import STORY
from tests.api.serving import Client, hosting, serving_in_thread, small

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


def test_llm(scripted_folder, capsys):
    ask_all(scripted_folder, **small(TELLS_THE_STORY))
    assert capsys.readouterr().out == "".join(f"{question}\n{STORY}\n\n" for question in QUESTIONS)


async def test_batch(scripted_folder, capsys):
    await continue_all(scripted_folder, ["<story>", "a" * 100, "<other>"], **small({"context_length": 128}))
    story, too_long, other = map(json.loads, capsys.readouterr().out.splitlines())
    assert (story["text"], other["text"]) == (STORY, "Bye")
    assert "maximum context length" in too_long["error"]
