"""Text, stops and streaming. `Client.text` also checks that the joined stream equals the whole reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from aserve.errors import RequestError
from aserve.tokenization.detokenize import DetokenizeParams, IncrementalDetokenizer
from aserve.tokenization.stop_regex import StopRegexCompiler
from aserve.tokenization.stops import RegexTimeBudget, StopChecker
from aserve.tokenization.tokenizer import Tokenizer
from tests.api.models import BOS, EOS, OTHER_EOS, STORY, TOKENIZER, VOCAB_SIZE, script_ids

BYTE_LEVEL = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=TOKENIZER))


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, STORY, "stop"),
        ({"max_tokens": 2}, "Once upon", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"stop": "END"}, "Once upon a time, the ", "stop"),
        ({"stop": "END", "no_stop_trim": True}, "Once upon a time, the END", "stop"),
        ({"stop": "po"}, "Once u", "stop"),
        ({"stop": "Once"}, "", "stop"),
        ({"stop": ["the", "time"]}, "Once upon a ", "stop"),
        ({"stop": "END", "max_tokens": 6}, "Once upon a time, the ", "stop"),
        ({"stop": "ENDING"}, STORY, "stop"),
        ({"stop": "last word"}, STORY, "stop"),
        ({"stop": "END", "max_tokens": 5}, "Once upon a time, the EN", "length"),
        ({"prompt": "abc<story>", "stop": ["abc", "cOnce", ""]}, STORY, "stop"),
        ({"stop_regex": r"[A-Z]{3}"}, "Once upon a time, the ", "stop"),
        ({"stop_regex": r"(?<=a )t\w+,"}, "Once upon a ", "stop"),
        ({"stop_regex": r"^ upon"}, STORY, "stop"),
        ({"stop_token_ids": script_ids("story")[2:3]}, "Once upon", "stop"),
        ({"stop_token_ids": script_ids("story")[2:3], "no_stop_trim": True}, "Once upon a ti", "stop"),
        ({"stop_token_ids": script_ids("story")[2:3], "ignore_eos": True}, STORY, "length"),
        ({"prompt": "<euro>"}, "cost: € each", "stop"),
        ({"prompt": "<euro>", "stop": "€"}, "cost: ", "stop"),
        ({"prompt": "<euro>", "max_tokens": 3}, "cost: \ufffd", "length"),
        ({"prompt": "<other>"}, "Bye", "stop"),
        ({"prompt": "<other>", "ignore_eos": True, "max_tokens": 3}, "Bye again", "length"),
        (
            {"prompt": "<other>", "ignore_eos": True, "max_tokens": 3, "skip_special_tokens": False},
            "Bye<|end|> again",
            "length",
        ),
        ({"prompt": "<spare>"}, "one two", "stop"),
        ({"echo": True, "max_tokens": 1}, "<story>Once", "length"),
    ],
)
async def test_text_and_finish_reason(scripted, fields, text, reason):
    assert await scripted.text(**{"prompt": "<story>", **fields}) == (text, reason)


async def test_the_match_is_reported_and_nothing_after_it_is_counted(scripted):
    for prompt, parameters, matched, ids in (
        ("<story>", {"stop": "END"}, "END", script_ids("story")[:6]),
        ("<story>", {}, EOS, [*script_ids("story"), EOS]),
        ("<other>", {}, OTHER_EOS, script_ids("other")[:2]),
    ):
        reply = await scripted.json(
            "/generate", {"text": prompt, "sampling_params": parameters, "return_logprob": True}
        )
        meta = reply["meta_info"]
        assert meta["finish_reason"] == {"type": "stop", "matched": matched}
        assert reply["output_ids"] == [token for _, token, _ in meta["output_token_logprobs"]] == ids
        assert meta["completion_tokens"] == len(ids)


async def test_raw_prompts_get_one_bos_and_so_do_chats(scripted):
    fields = {"max_tokens": 1, "return_token_ids": True}
    raw = await scripted.complete(prompt="Hi", **fields)
    chat = await scripted.json("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **fields})
    for reply in (raw, chat):
        ids = reply["choices"][0]["prompt_token_ids"]
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def decode_in_steps(tokenizer, ids, **rules):
    decoder = IncrementalDetokenizer(tokenizer, DetokenizeParams(**rules))
    return "".join(map(decoder.step, ids)) + decoder.finish()


@given(st.lists(st.integers(0, VOCAB_SIZE - 1)), st.booleans())
def test_any_tokens_decode_in_steps_as_they_do_at_once(ids, skip):
    assert decode_in_steps(BYTE_LEVEL, ids, skip_special_tokens=skip) == TOKENIZER.decode(ids, skip_special_tokens=skip)


def test_a_sentencepiece_continuation_reads_as_the_joint_decoding():
    spellings = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "▁b"]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    ids = tokenizer.encode("a b  é😀\nb", False)
    assert decode_in_steps(tokenizer, ids[1:]) == " b  é😀\nb"
    assert tokenizer.token_bytes(vocabulary["<0xF0>"]) == b"\xf0"


@given(
    st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), st.booleans()
)
def test_no_part_of_a_stop_is_released_and_no_other_text_is_lost(pieces, stops, as_patterns):
    rules = (
        DetokenizeParams(stop_regexes=tuple(map(StopRegexCompiler().compile, stops)))
        if as_patterns
        else DetokenizeParams(tuple(stops))
    )
    checker, seen, released = StopChecker(rules, RegexTimeBudget()), "", ""
    for piece in pieces:
        seen += piece
        released += checker.feed(piece)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert released == seen[: min(starts)]
            assert checker.matched in stops
            return
    assert (released + checker.held, checker.matched) == (seen, None)


@pytest.mark.parametrize(
    ("pattern", "pieces", "text", "matched"),
    [
        (r"\bcat\b", ["a cat", "egory"], "a category", None),
        (r"\bcat\b", ["a cat", "", " sat"], "a ", "cat"),
        (r"\bcat\b", ["a cat"], "a ", "cat"),
        (r"\d\.(?!\d)", ["3", ".", "14", ".", " x"], "3.1", "4."),
        (r"[.!]$", ["Hi", ".", " x"], "Hi", "."),
    ],
)
def test_a_stop_pattern_that_depends_on_the_next_character_waits_for_it(pattern, pieces, text, matched):
    checker, released = (
        StopChecker(DetokenizeParams(stop_regexes=(StopRegexCompiler().compile(pattern),)), RegexTimeBudget()),
        "",
    )
    for count, piece in enumerate(pieces, 1):
        released += "" if checker.matched else checker.feed(piece, is_last=count == len(pieces))
    assert (released + checker.held, checker.matched) == (text, matched)


def test_a_match_that_waits_still_wins_over_a_later_stop():
    checker = StopChecker(DetokenizeParams(("pon",), (StopRegexCompiler().compile(r"upon\b"),)), RegexTimeBudget())
    assert (checker.feed("Once upon"), checker.matched) == ("Once ", "upon")


def test_a_stop_pattern_that_backtracks_without_end_is_given_up():
    checker = StopChecker(
        DetokenizeParams(stop_regexes=(StopRegexCompiler().compile(r"(a|aa)+\1(?<!a)b"),)), RegexTimeBudget()
    )
    with pytest.raises(RequestError, match="too long"):
        checker.feed("a" * 200 + "cb")
