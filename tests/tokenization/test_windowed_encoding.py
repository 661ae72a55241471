"""A long text is tokenized in windows, which bounds the memory and must not change a token."""

import random
import re
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from aserve.errors import RequestError
from aserve.tokenization import windowed_encoding
from tests.api.serving import Client
from tests.command import address_of, process

WORDS = ["the", "quick", "fox", " ", "  ", "\n\n", "12", "1234567", "é", "😀", "日本語", ".", "aaaa", "<s>"]


def random_text(seed, words):
    return "".join(random.Random(seed).choices([*WORDS, *(f" {word}" for word in WORDS)], k=words))


@pytest.fixture(params=["byte level", "sentencepiece"])
def backend(request, monkeypatch):
    for name, chars in (("WINDOW_CHARS", 512), ("_MAX_WINDOW_CHARS", 4096), ("_MARGIN_CHARS", 96)):
        monkeypatch.setattr(windowed_encoding, name, chars)
    tokenizer = Tokenizer(models.BPE())
    template = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    if request.param == "byte level":
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), template])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = template
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([random_text(seed, 20) for seed in range(100)], trainer)
    return tokenizer


def in_windows(backend, text, specials=True):
    return [token for part in windowed_encoding.encode_in_windows(backend, text, specials) for token in part]


@pytest.mark.parametrize("specials", [False, True])
def test_windows_give_the_tokens_of_the_whole_text(backend, specials):
    for seed in range(20):
        repetition = ["", "a", "7", " ", "😀"][seed % 5] * 700
        text = random_text(seed, 400) + repetition + random_text(-seed, 900)
        assert in_windows(backend, text, specials) == backend.encode(text, add_special_tokens=specials).ids


def test_an_endless_repetition_is_exact_or_refused(backend):
    for piece in ("a", "12", "7", " ", "the "):
        text = piece * 10_000
        try:
            assert in_windows(backend, text) == backend.encode(text).ids
        except RequestError as error:
            assert "repeats itself" in str(error)


async def test_a_request_may_have_only_so_many_tokens(scripted, monkeypatch):
    monkeypatch.setattr("aserve.tokenization.tokenizer.MAX_TOKENIZED", 100)
    assert (await scripted.json("/tokenize", {"prompt": ["a" * 49] * 2}))["count"] == [50, 50]
    assert "more than 100 tokens" in await scripted.refusal("/tokenize", {"prompt": ["a" * 50] * 2})
    chat = {"model": "m", "messages": [{"role": "user", "content": "a" * 100}]}
    assert "more than 100 tokens" in await scripted.refusal("/v1/messages/count_tokens", chat)


async def test_millions_of_tokens_are_counted_in_little_memory(scripted_folder):
    def peak_mib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]) >> 10

    command = ["-m", "aserve", scripted_folder, "--device", "cpu", "--port", 0, "--max-total-tokens", 4096]
    async with process(*command) as child, Client(await address_of(child)) as client:
        before, digits = peak_mib(), "1234567890" * 300_000
        assert (await client.json("/tokenize", {"prompt": digits}))["count"] == len(digits) + 1
        chat = {"model": "m", "messages": [{"role": "user", "content": digits}]}
        assert (await client.json("/v1/messages/count_tokens", chat))["input_tokens"] > len(digits)
        assert peak_mib() - before < 200
