"""Stop strings and regexes, in text that arrives in pieces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aserve.errors import RequestError
from aserve.tokenization.detokenize import DetokenizeParams, ThinkingBlock
from aserve.tokenization.stop_regex import StopRegexCompiler
from aserve.tokenization.stops import RegexTimeBudget, StopChecker, make_stop_checker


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


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("<t>", " <t>a.\n</t>\n\nb.c", " <t>a.\n</t>\n\nb"),
        ("<t>", "<t>a. and no end", "<t>a. and no end"),
        ("<t>", "<b.c", "<b"),
        ("<t>", "\n<t", ""),
        ("<t>", "<t", "<t"),
        ("", "a.</t>b\nc", "a.</t>b"),
    ],
)
def test_stops_spare_a_thinking_block_however_the_text_is_split(start, text, expected):
    params = DetokenizeParams(stop_strings=(".", "\n"), thinking_block=ThinkingBlock(start, "</t>"))
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        checker = make_stop_checker(params, RegexTimeBudget())
        released = "".join(checker.feed(piece) for piece in pieces if checker.matched is None)
        assert released + checker.finish("") == expected
