"""Text, stops and streaming. `Client.text` also checks that the joined stream equals the whole reply."""

import pytest

from tests.api.models import EOS, OTHER_EOS, STORY, script_ids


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
