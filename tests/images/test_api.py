"""Images through each dialect, and what a client hears if one is wrong."""

import asyncio
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import aserve
from examples.images import ask_about
from tests.api.serving import Client, serving, serving_in_thread, small
from tests.images.models import BOI, EOI, IMAGE, data_url, encoded, in_base64, noise, user

CHAT = "/v1/chat/completions"
PICTURE, OTHER = noise(60, 42), noise(60, 42, seed=1)
PICTURE_TOKENS = 40
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = "See <boi><image><eoi> now"


@pytest.fixture(scope="module")
def oracle(oracle_of):
    return oracle_of("qwen3_vl")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "open").mkdir()
    for path in ("open/a picture.png", "closed.png"):
        PICTURE.save(folder / path)
    (folder / "open/link.png").symlink_to(folder / "closed.png")
    return folder


@pytest.fixture(scope="module")
def url(oracle, media):
    limits = {"max_images_per_prompt": 5, "max_image_size": 100_000, "max_image_pixels": 10**6}
    with serving_in_thread(
        oracle.folder, allowed_local_media_path=media / "open", tool_call_parser="hermes", **limits
    ) as url:
        yield url


@pytest.fixture
async def client(url):
    async with Client(url) as client:
        yield client


def chat(*parts, **more):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 6, **GREEDY, **more}


def image_url(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def anthropic_image(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)}}


def generation(image_data, **prompt):
    params = {"max_new_tokens": 2, **GREEDY}
    return {**(prompt or {"text": PROMPT}), "image_data": image_data, "sampling_params": params, "return_logprob": True}


def scores(reply):
    return pytest.approx([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]], abs=1e-4)


async def seen(client, image_data, **prompt):
    """Logprobs, which tell whether two requests showed the model the same."""
    return scores(await client.json("/generate", generation(image_data, **prompt)))


async def test_every_dialect_gives_transformers_answer(client, oracle):
    inputs = oracle.inputs(*user("One", PICTURE, "two", OTHER))
    length = inputs["input_ids"].shape[1]
    output = oracle.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, length:]
    expected = oracle.processor.tokenizer.decode(output, skip_special_tokens=True)
    assert len(expected) > 5

    body = chat("One", image_url(PICTURE), "two", image_url(OTHER))
    reply = await client.json(CHAT, body)
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (expected, length)
    assert (await client.json("/tokenize", body))["tokens"] == inputs["input_ids"][0].tolist()

    body = chat("One", anthropic_image(PICTURE), "two", anthropic_image(OTHER), model="m")
    assert (await client.json("/v1/messages", body))["content"][0]["text"] == expected
    assert await client.json("/v1/messages/count_tokens", body) == {"input_tokens": length}

    first, second = ({"type": "input_image", "image_url": data_url(one), "detail": "auto"} for one in (PICTURE, OTHER))
    body = {"input": chat("One", first, "two", second)["messages"], "max_output_tokens": 6, **GREEDY}
    reply = await client.json("/v1/responses", body)
    assert reply["output"][0]["content"][0]["text"] == expected
    later = await client.json("/v1/responses", body | {"input": "More", "previous_response_id": reply["id"]})
    assert later["usage"]["input_tokens_details"]["cached_tokens"] > 2 * PICTURE_TOKENS
    assert (await client.json("/model_info"))["has_image_understanding"]


async def test_images_in_tool_results_follow_the_order_of_the_calls(client):
    def conversation(*results):
        calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "ab"]
        blocks = [{"type": "tool_result", "tool_use_id": n, "content": [anthropic_image(i)]} for n, i in results]
        turns = [("user", [anthropic_image(noise(16, 16))]), ("assistant", calls), ("user", blocks)]
        return {"model": "m", "max_tokens": 8, "messages": [{"role": r, "content": c} for r, c in turns], **GREEDY}

    async def uncached(*results):
        return (await client.json("/v1/messages", conversation(*results)))["usage"]["input_tokens"]

    assert await uncached(("a", PICTURE), ("b", OTHER)) > 2 * PICTURE_TOKENS
    assert await uncached(("b", OTHER), ("a", PICTURE)) <= 16
    assert await uncached(("a", OTHER), ("b", PICTURE)) > 2 * PICTURE_TOKENS

    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": data_url(PICTURE)}],
    }
    items = [{"role": "user", "content": "Look"}, {"type": "function_call", "call_id": "a", "name": "f"}]
    with_image, without = [
        (await client.json("/v1/responses", {"input": [*items, last], "max_output_tokens": 1}))["usage"]["input_tokens"]
        for last in (output, output | {"output": ""})
    ]
    assert with_image - without == PICTURE_TOKENS + 2


async def test_every_way_to_give_generate_an_image(client, oracle, media):
    expected, path = await seen(client, data_url(PICTURE)), media / "open/a picture.png"
    assert expected != (await seen(client, data_url(OTHER))).expected
    for given in (in_base64(PICTURE), [in_base64(PICTURE)], {"url": data_url(PICTURE)}, str(path), path.as_uri()):
        assert (await seen(client, given)).expected == expected
    expanded = PROMPT.replace("<image>", "<image>" * PICTURE_TOKENS)
    for prompt in (
        {"text": expanded},
        *({"input_ids": oracle.processor.tokenizer.encode(t)} for t in (PROMPT, expanded)),
    ):
        assert (await seen(client, data_url(PICTURE), **prompt)).expected == expected

    batch = generation([[data_url(OTHER)] * 2, None, data_url(PICTURE)], text=[PROMPT * 2, "Text", PROMPT])
    replies = await client.json("/generate", batch)
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [100, 4, 50]
    assert scores(replies[2]).expected == expected


def _oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PICTURE, exif=exif)
    return data, ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def _rotated(*other_tags):
    tags = [struct.pack("<HHI4s", *tag) for tag in ((0x0112, 3, 1, b"\6"), *other_tags)]  # A viewer turns it clockwise.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
    return encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif), PICTURE


def _transparent_16_bits():
    levels = np.asarray(PICTURE.convert("L")).astype(np.uint16) * 257
    levels[:, :30], expected = 1000, PICTURE.convert("L")
    expected.paste("white", (0, 0, 30, 42))
    return encoded(Image.fromarray(levels), transparency=1000), expected


def _half_transparent():
    image, expected = PICTURE.convert("RGBA"), PICTURE.copy()
    image.paste((9, 9, 9, 0), (0, 0, 30, 42))
    expected.paste("white", (0, 0, 30, 42))
    return encoded(image), expected


def _as_pillow_shows(data):
    return data, Image.open(io.BytesIO(data)).convert("RGB")


FILES = {
    "rotated": _rotated(),
    **{f"orientation {number}": _oriented(number) for number in range(10)},
    "rotated, with its resolution as text": _rotated((0x011A, 2, 3, b"72")),
    "damaged exif": (encoded(PICTURE, exif=b"Exif\0\0not a TIFF header"), PICTURE),
    "motion photo": _as_pillow_shows(encoded(PICTURE, "JPEG", progressive=True) + b"video\xff\xda" * 300),
    "transparent in 16 bits": _transparent_16_bits(),
    "transparent": _half_transparent(),
    "16 bits": (
        encoded(Image.fromarray(np.asarray(PICTURE.convert("L")).astype(np.uint16) * 257)),
        PICTURE.convert("L"),
    ),
    "one bit": _as_pillow_shows(encoded(PICTURE.convert("1"))),
    "jpeg": _as_pillow_shows(encoded(PICTURE, "JPEG")),
    "cmyk": _as_pillow_shows(encoded(PICTURE.convert("CMYK"), "JPEG")),
    "webp": (encoded(PICTURE, "WEBP", lossless=True), PICTURE),
    "animated gif": _as_pillow_shows(encoded(PICTURE, "GIF", save_all=True, append_images=[OTHER])),
    "one pixel": (encoded(Image.new("L", (1, 1), 77)), Image.new("RGB", (8, 8), (77, 77, 77))),
}


@pytest.mark.parametrize("name", FILES)
async def test_formats_and_colour_modes(client, name):
    data, as_shown = FILES[name]
    assert (await seen(client, in_base64(data))).expected == await seen(client, data_url(as_shown.convert("RGB")))


def _claiming(width, height):
    """A PNG whose header alone is that of a huge one."""
    data, header = encoded(Image.new("L", (1, 1))), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def _with_scans(count, **options):
    """A JPEG whose last scan, empty, is repeated."""
    data = encoded(PICTURE, "JPEG", **options)
    start = data.rindex(b"\xff\xda")
    return data[:-2] + data[start : start + 2 + data[start + 3]] * count + data[-2:]


async def test_bad_images_are_refused_and_harm_no_one(client, media):
    part = "messages[0].content[0].image_url.url"
    stray = [BOI, *[IMAGE] * 39, EOI, IMAGE]
    cases = [
        (CHAT, chat(image_url(b"not an image")), f"{part} is not a PNG, JPEG, WebP or GIF"),
        (CHAT, chat(image_url(encoded(PICTURE, "BMP"))), "is not a PNG"),
        (CHAT, chat(image_url(encoded(PICTURE)[:2000])), f"{part} is a damaged image"),
        (CHAT, chat(image_url(_with_scans(300, progressive=True))), "256 scans"),
        (CHAT, chat(image_url(_with_scans(300))), "256 scans"),
        (CHAT, chat(image_url("data:image/png;base64,é")), "not valid base64"),
        (CHAT, chat(image_url("data:image/svg+xml,<svg/>")), "not in base64"),
        (CHAT, chat(image_url(noise(300, 300))), "--max-image-size"),
        (CHAT, chat(image_url(_claiming(2000, 2000))), "2000x2000, more than the limit"),
        (CHAT, chat(image_url(_claiming(10**5, 10**5))), "--max-image-pixels"),
        (CHAT, chat(image_url(Image.new("L", (900, 2)))), "900x2, which this model cannot take"),
        (CHAT, chat(*[image_url(PICTURE)] * 6), "--max-images-per-prompt"),
        (CHAT, chat(*[image_url(noise(96, 96))] * 4), "images alone need"),
        (CHAT, chat(image_url(PICTURE), max_tokens=500), "maximum context length"),
        (CHAT, chat(image_url(PICTURE), "<image>"), "2 image placeholder(s) for 1 image(s)"),
        (CHAT, chat({"type": "image_url", "image_url": {"url": 3}}), "not int"),
        (CHAT, chat(image_url(str(media / "closed.png"))), "--allowed-local-media-path"),
        (CHAT, chat(image_url(str(media / "open/../closed.png"))), "--allowed-local-media-path"),
        (CHAT, chat(image_url(str(media / "open/link.png"))), "--allowed-local-media-path"),
        (CHAT, chat(image_url(str(media / "open"))), "names no file"),
        (CHAT, chat(image_url(f"{client.url}/health")), "not public"),
        ("/v1/responses", {"input": chat({"type": "input_image", "file_id": "f"})["messages"]}, "stores no files"),
        ("/v1/completions", {"prompt": PROMPT, "image_data": data_url(PICTURE)}, "/generate"),
        ("/generate", generation(data_url(PICTURE), text="None"), "0 image placeholder(s) for 1 image(s)"),
        ("/generate", generation([data_url(PICTURE)] * 2), "1 image placeholder(s) for 2 image(s)"),
        ("/generate", generation(data_url(PICTURE), input_ids=[IMAGE] * 39), "39 image placeholder(s)"),
        ("/generate", generation(data_url(PICTURE), input_ids=stray), "in runs of 40"),
        ("/generate", generation([data_url(PICTURE)], text=[PROMPT] * 2), "1 entries for 2 prompts"),
    ]
    expected = await seen(client, data_url(OTHER))
    *refusals, beside = await asyncio.gather(
        *(client.refusal(path, body) for path, body, _ in cases), seen(client, data_url(OTHER))
    )
    assert [
        (cause, refusal) for (*_, cause), refusal in zip(cases, refusals, strict=True) if cause not in refusal
    ] == []
    assert beside.expected == expected
    await client.until_memory_is_free()


async def test_responses_drop_old_images_to_fit(client):
    turn = chat({"type": "input_image", "image_url": data_url(noise(96, 96))})["messages"]
    reply = await client.json("/v1/responses", {"input": turn * 4, "truncation": "auto", "max_output_tokens": 1})
    assert reply["usage"]["input_tokens"] // 144 == 3


async def test_truncating_never_cuts_an_image(oracle):
    async with serving(oracle.folder, context_length=64, allow_auto_truncate=True) as client:
        reply = await client.json("/generate", generation(data_url(PICTURE), text=PROMPT + "a" * 99))
        assert reply["meta_info"]["prompt_tokens"] == 63
        late = generation(data_url(PICTURE), text="a" * 40 + PROMPT)
        assert "maximum context length" in await client.refusal("/generate", late)


def test_python_takes_objects_too(oracle, media):
    path, lazy = media / "closed.png", Image.open(io.BytesIO(FILES["rotated"][0]))
    with aserve.LLM(oracle.folder, **small({})) as llm:
        given = [{"image_data": one} for one in (lazy, lazy, encoded(PICTURE), path, [data_url(PICTURE)], OTHER)]
        completions = llm.generate([PROMPT] * 6, given, max_tokens=1, logprobs=True, **GREEDY)
        with pytest.raises(aserve.RequestError, match="--allowed-local-media-path"):
            llm.generate(PROMPT, image_data=str(path))
    first, *same, other = (completion.logprobs[0].logprob for completion in completions)
    assert same == pytest.approx([first] * 4, abs=1e-4)
    assert other != pytest.approx(first, abs=1e-4)


def test_the_example(oracle, media):
    inputs = oracle.inputs(*user(PICTURE, "What?"))
    output = oracle.model.generate(**inputs, max_new_tokens=128, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answer = ask_about(oracle.folder, [media / "closed.png"], "What?", **small({}))
    assert answer == oracle.processor.tokenizer.decode(output, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}[{{ m.content }}]{% endfor %}", "[Hi][A<boi>{}<eoi>]"),
        (
            "{% for m in messages %}[{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' "
            "if part.type == 'image' }}{% endfor %}]{% endfor %}",
            "[Hi][A{}]",
        ),
    ],
    ids=["only text", "only parts"],
)
async def test_templates_that_read_one_form_of_content(oracle, template, expected):
    body = {"messages": [{"role": "system", "content": "Hi"}, *chat("A", image_url(PICTURE))["messages"]]}
    async with serving(oracle.folder, chat_template=template) as client:
        tokens = (await client.json("/tokenize", body))["tokens"]
    assert oracle.processor.tokenizer.decode(tokens) == expected.format("<image>" * PICTURE_TOKENS)
