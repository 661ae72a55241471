"""What one request asks for, or suffers, stays with that request."""

import pytest
import torch

from aserve.errors import StartError
from aserve.messages import Abort, CacheFlushed, FlushCache
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import oracle_logprobs, save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


@pytest.fixture(scope="module")
def engine(llama):
    with Harness(llama[0], max_total_tokens=320, chunked_prefill_size=32) as engine:
        yield engine


def test_penalties_and_bias_follow_their_definitions_through_retraction(llama, engine):
    options = {"frequency_penalty": -0.3, "presence_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": ((7, 2.0),)}
    replies = engine.generate(random_prompts(5, 9, 12), 140, **options)
    assert any(reply.finish.retractions for reply in replies)
    for reply in replies:
        with torch.no_grad():
            rows = llama[1](torch.tensor([reply.request.prompt + reply.tokens])).logits[0, -141:-1]
        for index, logits in enumerate(rows):
            counts = torch.bincount(torch.tensor(reply.tokens[:index], dtype=torch.long), minlength=len(logits))
            logits = torch.where(counts > 0, torch.where(logits > 0, logits / 1.2, logits * 1.2) - 0.5, logits)
            logits = logits + 0.3 * counts + 2.0 * (torch.arange(len(logits)) == 7)
            assert reply.scores[index].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)
        assert len(set(reply.tokens)) < len(reply.tokens)


def test_seeded_draws_do_not_depend_on_neighbours_or_retraction(llama, engine):
    prompts = random_prompts(5, 9, 12, seed=1)
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 11}
    together = engine.generate(prompts, 140, **options)
    assert together[-1].finish.retractions
    (alone,) = engine.generate(prompts[-1:], 140, **options)
    assert alone.tokens == together[-1].tokens
    first = (oracle_logprobs(llama[1], prompts[-1])[-1] / 0.8).log_softmax(-1)[alone.tokens[0]]
    assert alone.scores[0].logprob == pytest.approx(first.item(), abs=1e-3)


@pytest.mark.parametrize("failing", ["fill_mask", "advance"])
def test_a_failing_grammar_ends_its_request_alone(llama, engine, failing):
    class Broken:
        def fill_mask(self, mask):
            mask[:] = -1

        def ends_with(self, token):
            return False

        def advance(self, token):
            pass

    def fail(*_):
        raise RuntimeError("out of fuel")

    setattr(Broken, failing, fail)
    broken, neighbour = engine.run([engine.request([5, 6], grammar=Broken()), engine.request([7, 8])])
    assert (broken.finish.reason, broken.finish.message) == ("error", "The grammar failed: out of fuel")
    assert_matches_oracle(llama[1], neighbour)


def test_logits_of_nan_end_their_request_alone(tmp_path):
    model = save_tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[9] = torch.inf
    model.save_pretrained(tmp_path)
    with Harness(tmp_path) as engine:
        poisoned, neighbour = engine.generate([[5] * 20 + [9], [7, 8]], 4)
        (later,) = engine.generate([[5] * 20], 4)
    assert poisoned.finish.reason == "error"
    assert_matches_oracle(model, neighbour)
    assert_matches_oracle(model, later)


def test_an_aborted_prompt_leaves_only_written_pages_and_a_flush_none(llama, engine):
    (prompt,) = random_prompts(300, seed=2)
    (reply,) = engine.submit([engine.request(prompt)])
    engine.next_event()
    engine.thread.send(Abort((reply.request.key,)))
    while not reply.finish:
        engine.next_event()
    (retried,) = engine.generate([prompt])
    assert retried.prefill.cached_tokens > 0
    assert_matches_oracle(llama[1], retried)

    engine.thread.send(FlushCache())
    while not isinstance(event := engine.next_event(), CacheFlushed):
        pass
    assert event.flushed
    assert engine.generate([prompt])[0].prefill.cached_tokens == 0


def test_mem_fraction_static_is_the_share_for_weights_and_pool(llama, monkeypatch):
    monkeypatch.setattr("aserve.engine.startup.free_bytes", lambda device: 4 << 20)
    weights, token_bytes = sum(p.nbytes for p in llama[1].parameters()), 2 * 2 * 2 * 16 * 4
    with Harness(llama[0], device="cpu", mem_fraction_static=0.5) as engine:
        assert 0 <= ((2 << 20) - weights) // token_bytes - engine.info.max_total_tokens < 32
    with (
        pytest.raises(StartError, match="raise --mem-fraction-static"),
        Harness(llama[0], device="cpu", mem_fraction_static=0.1),
    ):
        pass
