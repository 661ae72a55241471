"""Each family gives transformers' logprobs for prompts with images, whatever else the engine does meanwhile."""

import asyncio

import pytest

import aserve
from aserve.engine.plan import Plan
from aserve.models.vision.tower import VisionTower
from tests.api.serving import serving
from tests.images.models import FAMILIES, IMAGE, in_base64, noise, user
from tests.tiny import DEVICE

SETTINGS = {"device": DEVICE, "dtype": "float32", "max_total_tokens": 4096, "max_running_requests": 8, "page_size": 4}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 5, "logprobs": True}
# The unified Gemma 4 has only a processor that resamples with torchvision. These sizes need no resampling for it.
WIDE, TALL, OTHER = noise(60, 42, seed=1), noise(30, 84, seed=2), noise(60, 42, seed=3)


def engine_for(oracle, name, **settings):
    whole_images = {"gemma3": 40, "gemma4": 72, "gemma4_unified": 72}
    return aserve.Engine(oracle.folder, **{**SETTINGS, "chunked_prefill_size": whole_images.get(name, 24), **settings})


async def ask_together(engine, oracle, chats, **options):
    completions = await asyncio.gather(*(engine.chat(messages, **GREEDY | options) for messages, _ in chats))
    for completion, chat in zip(completions, chats, strict=True):
        oracle.check(completion, *chat)
    return completions


@pytest.fixture
def encodings(monkeypatch):
    """The key of each image that a tower encodes."""
    keys, encode = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda tower, image: keys.append(image.key) or encode(tower, image))
    return keys


@pytest.mark.parametrize("name", FAMILIES)
async def test_images_beside_text_across_chunks_and_cache_hits(oracle_of, encodings, name):
    oracle = oracle_of(name)
    two = user("Compare", WIDE, "with this one:", TALL, "and answer.")
    chats = [user("Only text."), two, user(TALL, "What is it?"), user("More text, which is longer than the first.")]
    async with engine_for(oracle, name) as engine:
        encodings.clear()
        await ask_together(engine, oracle, chats, prompt_logprobs=True)
        assert len(encodings) == 2

        again, changed = await ask_together(engine, oracle, [two, user("Compare", OTHER, "with this one:", TALL)])
        first_image_token = oracle.inputs(*two)["input_ids"][0].tolist().index(IMAGE)
        assert again.cached_tokens > first_image_token + 32 >= changed.cached_tokens + 32
        assert len(encodings) == 3


@pytest.mark.parametrize("name", [name for name in FAMILIES if "moe" not in name])
async def test_a_hit_that_ends_inside_an_image(oracle_of, name):
    """A hit stops at the last whole page, or the last snapshot of a recurrent state, and the prompt ends soon after."""
    oracle = oracle_of(name)
    chat = user("A" * (30 if name == "qwen3_5" else 0) + "See", noise(96, 96) if name == "qwen3_5" else WIDE)
    ids = oracle.inputs(*chat)["input_ids"][0].tolist()
    async with engine_for(oracle, name, page_size=32) as engine:
        await ask_together(engine, oracle, [chat])
        (warm,) = await ask_together(engine, oracle, [chat])
    assert ids[warm.cached_tokens - 1] == ids[warm.cached_tokens] == IMAGE


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
async def test_retracted_requests_resume(oracle_of, name):
    oracle, images = oracle_of(name), [noise(60, 42, seed) for seed in range(2)]
    inputs = [oracle.inputs(*user(image, "Why?")) for image in images]
    body = {
        "input_ids": [one["input_ids"][0].tolist() for one in inputs],
        "image_data": list(map(in_base64, images)),
        "sampling_params": {"temperature": 0, "ignore_eos": True, "max_new_tokens": 120},
        "return_logprob": True,
    }
    async with serving(oracle.folder, **SETTINGS | {"max_total_tokens": 300, "disable_radix_cache": True}) as client:
        replies = await client.json("/generate", body)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for one, reply in zip(inputs, replies, strict=True):
        expected = oracle.logprobs(one, reply["output_ids"])[-121:-1][range(120), reply["output_ids"]]
        scores = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert scores == pytest.approx(expected.tolist(), abs=1e-3)


async def test_more_images_than_the_feature_cache_holds(oracle_of, encodings, monkeypatch):
    monkeypatch.setattr(Plan, "feature_cache_tokens", 50)
    oracle = oracle_of("qwen3_vl")
    async with engine_for(oracle, "qwen3_vl", chunked_prefill_size=256, disable_radix_cache=True) as engine:
        encodings.clear()
        await ask_together(engine, oracle, [user(WIDE, WIDE, TALL, WIDE), user("And", OTHER)])
    assert len(encodings) == 4


async def test_8_bit_weights(oracle_of):
    oracle, chat = oracle_of("qwen3_vl"), user("See", WIDE, "and tell me what it shows.")
    async with engine_for(oracle, "qwen3_vl", quantization="w8a8_int8") as engine:
        completion = await engine.chat(chat[0], **GREEDY, prompt_logprobs=True)
    assert oracle.errors(completion, *chat).mean() < oracle.errors(completion, chat[0], [OTHER]).mean() / 4


@pytest.mark.parametrize(
    ("name", "algorithm"), [("qwen3_5", "NGRAM"), ("qwen3_vl", "STANDALONE"), ("gemma3", "STANDALONE")]
)
async def test_drafts(oracle_of, name, algorithm):
    oracle = oracle_of(name)
    draft = {"speculative_draft_model_path": oracle.folder} if algorithm == "STANDALONE" else {}
    async with engine_for(
        oracle, name, speculative_algorithm=algorithm, disable_speculative_backoff=True, **draft
    ) as engine:
        await ask_together(engine, oracle, [user("A", WIDE, "and", TALL), user("Only text.")], max_tokens=12)


async def test_two_ranks(oracle_of):
    oracle = oracle_of("qwen3_vl")
    async with engine_for(oracle, "qwen3_vl", device="cpu", tp_size=2) as engine:
        await ask_together(engine, oracle, [user("A", WIDE, "and", TALL), user("Only text."), user(WIDE)])


async def test_pan_and_scan(oracle_of):
    oracle, chat = oracle_of("gemma3"), user("Look:", noise(90, 30), "Well?")
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 24}
    async with engine_for(oracle, "gemma3", mm_processor_kwargs=crops) as engine:
        completion = await engine.chat(chat[0], **GREEDY)
    assert completion.prompt_tokens > 4 * 36
    oracle.check(completion, *chat, **crops)


async def test_qwen_resamples_as_its_processor_is_set_to(oracle_of):
    oracle, chat = oracle_of("qwen3_vl"), user(noise(150, 99))
    async with engine_for(oracle, "qwen3_vl", mm_processor_kwargs={"resample": 2}) as engine:
        oracle.check(await engine.chat(chat[0], **GREEDY), *chat, resample=2)


async def test_qwen_without_resizing_refuses_what_it_has_no_memory_for(oracle_of):
    oracle, chat = oracle_of("qwen3_vl"), user(noise(64, 40))
    async with engine_for(oracle, "qwen3_vl", mm_processor_kwargs={"do_resize": False, "max_pixels": 60000}) as engine:
        oracle.check(await engine.chat(chat[0], **GREEDY), *chat)
        for image in (WIDE, noise(256, 256)):
            with pytest.raises(aserve.RequestError, match="multiples of 8 and at most 60000 pixels"):
                await engine.chat(user(image)[0])


async def test_compiled_decodes_keep_the_rotary_offset(oracle_of):
    oracle = oracle_of("qwen3_vl")
    async with engine_for(oracle, "qwen3_vl", enable_torch_compile=True) as engine:
        await ask_together(engine, oracle, [user("A", WIDE), user("Only text.")])
