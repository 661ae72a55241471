import pytest
from transformers import PreTrainedTokenizerFast

from aserve.api.grammar.thinking_budget import ThinkingBudget
from aserve.tokenization.tokenizer import Tokenizer
from tests.api.replies.replies import parse
from tests.api.replies.test_wire_formats import spec_of, vocabulary_of


@pytest.mark.parametrize("has_grammar", [False, True])
@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "harmony"])
def test_the_block_is_closed_at_the_budget_and_drafts_can_be_taken_back(name, has_grammar):
    vocabulary, spec = vocabulary_of(name), spec_of(name)
    markers, tokenizer = spec.reasoning_format, Tokenizer(PreTrainedTokenizerFast(tokenizer_object=vocabulary.backend))
    budget = ThinkingBudget(tokenizer, 3, markers.start, markers.end, markers.closings)
    position = budget.start(vocabulary.compiler.compile(spec.grammar).start() if has_grammar else None)
    tokens = vocabulary.encode(markers.start + "xyz")
    for token in tokens:
        assert token in vocabulary.allowed(position)
        position.advance(token)
    assert vocabulary.allowed(position) == set(vocabulary.encode(markers.end))

    position.advance(*vocabulary.encode(markers.end))
    position.rollback(2)
    assert len(vocabulary.allowed(position)) > 100
    position.advance(tokens[-1])

    while len(allowed := vocabulary.allowed(position)) <= 2:
        tokens.append(max(allowed))  # Of harmony's channels, `final`.
        position.advance(tokens[-1])
    text = vocabulary.backend.decode(tokens, skip_special_tokens=False)
    answer = "" if has_grammar or name != "harmony" else "<|message|>"
    assert parse(spec, [text + answer + "Yes"]) == ("xyz", "Yes", [])
