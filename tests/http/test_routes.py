"""The routes that generate nothing."""

import aserve
from tests.api.models import TOKENIZER


async def test_flushing_forgets_cached_prefixes_unless_requests_run(scripted):
    async def cached():
        reply = await scripted.complete(prompt="a" * 40 + "<story>", stop="upon")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    await cached()
    assert await cached() == 32
    assert await scripted.send("/flush_cache") == (200, "Cache flushed.\n")
    assert await cached() == 0
    busy = await scripted.open_stream()
    assert await scripted.status("/flush_cache?timeout=0.05", {}) == 400
    busy.close()
    assert await scripted.status("/flush_cache?timeout=60", {}) == 200
    assert "timeout" in await scripted.refusal("/flush_cache?timeout=nan")


async def test_descriptions(tiny, random_folder):
    (card,) = (await tiny.json("/v1/models"))["data"]
    assert (card["id"], card["max_model_len"]) == ("org/tiny", 512)
    assert await tiny.json("/v1/models/org/tiny") == card
    assert "org/other" in await tiny.refusal("/v1/models/org/other", status=404)
    model = await tiny.json("/get_model_info")
    assert (model["model_path"], model["model_type"], model["tool_call_parser"]) == (
        str(random_folder),
        "llama",
        "qwen",
    )
    server = await tiny.json("/server_info")
    assert (server["version"], server["status"], server["chunked_prefill_size"]) == (aserve.__version__, "ready", 32)
    for path in ("/health", "/health_generate", "/ready"):
        assert await tiny.send(path) == (200, "")


async def test_tokenize_and_detokenize(tiny):
    ids = TOKENIZER.encode("Hé").ids
    assert await tiny.json("/tokenize", {"prompt": "Hé"}) == {"tokens": ids, "count": 4, "max_model_len": 512}
    batch = await tiny.json("/v1/tokenize", {"prompt": ["Hé", ""], "add_special_tokens": False})
    assert (batch["tokens"], batch["count"]) == ([ids[1:], []], [3, 0])
    assert await tiny.json("/detokenize", {"tokens": ids}) == {"text": "Hé"}
    assert await tiny.json("/v1/detokenize", {"tokens": [ids], "skip_special_tokens": False}) == {"text": ["<s>Hé"]}
    assert "tokens" in await tiny.refusal("/detokenize", {"tokens": [-1]})
