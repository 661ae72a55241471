"""What one request asks for, or suffers, stays with that request."""

import pytest
import torch

from aserve.errors import StartError
from aserve.messages import Abort, Control, ControlDone, FlushCache, LogprobParams
from aserve.scheduling.step import MAX_CHUNKS
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import oracle_logprobs, save_tiny_model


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
            assert reply.logprobs[index].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)
        assert len(set(reply.tokens)) < len(reply.tokens)


def test_seeded_draws_do_not_depend_on_neighbours_or_retraction(llama, engine):
    prompts = random_prompts(5, 9, 12, seed=1)
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 11}
    together = engine.generate(prompts, 140, **options)
    assert together[-1].finish.retractions
    (alone,) = engine.generate(prompts[-1:], 140, **options)
    assert alone.tokens == together[-1].tokens
    first = (oracle_logprobs(llama[1], prompts[-1])[-1] / 0.8).log_softmax(-1)[alone.tokens[0]]
    assert alone.logprobs[0].logprob == pytest.approx(first.item(), abs=1e-3)


@pytest.mark.parametrize("failing", ["fill_mask", "advance"])
def test_a_failing_grammar_ends_its_request_alone(llama, engine, failing):
    class Broken:
        def fill_mask(self, mask):
            mask[:] = -1

        def advance(self, token):
            pass

    def fail(*_):
        raise RuntimeError("out of fuel")

    setattr(Broken, failing, fail)
    broken, neighbour = engine.run([engine.request([5, 6], grammar=Broken()), engine.request([7, 8])])
    assert (broken.finish.reason, broken.finish.message) == ("error", "The grammar failed: out of fuel")
    assert_matches_oracle(llama[1], neighbour)


def test_logits_of_nan_end_their_request_alone(tmp_path, monkeypatch):
    """An infinite weight, which a start would refuse, stands for an overflow that only one token causes."""
    monkeypatch.setattr("aserve.checkpoint.loading.check_values", lambda source, shard: None)
    model = save_tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[9] = torch.inf
    model.save_pretrained(tmp_path)
    with Harness(tmp_path) as engine:
        poisoned, neighbour = engine.generate([[5] * 20 + [9], [7, 8]], 4)
        (later,) = engine.generate([[5] * 20], 4)
    assert poisoned.finish.reason == "error"
    assert_matches_oracle(model, neighbour)
    assert_matches_oracle(model, later)


def test_a_grammar_sees_each_token_once_through_overlap_and_retraction(engine):
    class Counting:
        """Allows only the token after the last one that it has seen."""

        def __init__(self):
            self.seen = [9]

        def fill_mask(self, mask):
            mask[:] = 0
            mask.view("uint8")[(self.seen[-1] + 1) // 8] = 1 << (self.seen[-1] + 1) % 8

        def advance(self, token):
            self.seen.append(token)

    replies = engine.run([engine.request(prompt, 140, grammar=Counting()) for prompt in random_prompts(5, 9, 12)])
    assert replies[-1].finish.retractions
    for reply in replies:
        assert reply.tokens == reply.request.grammar.seen[1:] == list(range(10, 150))


def test_a_scored_prompt_that_is_retracted_between_chunks_gets_each_score_once(llama, monkeypatch):
    monkeypatch.setattr("aserve.scheduling.step_scheduler._HEADROOM_TOKENS", 0)
    with Harness(llama[0], max_total_tokens=96, chunked_prefill_size=4) as engine:
        short, long = random_prompts(4, 80)
        replies = engine.run([engine.request(short, 30), engine.request(long, 2, LogprobParams(prompt_start=0))])
    assert replies[1].finish.retractions
    for reply in replies:
        assert_matches_oracle(llama[1], reply)


def test_the_step_after_a_stop_is_dropped_and_its_row_and_pages_serve_the_next(llama):
    with Harness(llama[0], max_running_requests=1, max_total_tokens=32) as engine:
        first, second = random_prompts(14, 24)
        varied = {"temperature": 5.0, "seed": 1}
        (whole,) = engine.generate([first], 8, **varied)
        for count in (1, 2, 3, 4):  # The dropped token's slot is on both sides of a page's end.
            for prompt in (first + whole.tokens, second):
                stopping = engine.request(first, 8, stop_token_ids={whole.tokens[count - 1]}, **varied)
                stopped, heir = engine.run([stopping, engine.request(prompt)])
                assert (stopped.tokens, stopped.finish.reason) == (whole.tokens[:count], "stop")
                assert len(stopped.logprobs) == count
                assert_matches_oracle(llama[1], heir)


def test_more_prompts_at_once_than_a_step_takes(llama):
    """Those of the first step wait with a token on the device while the others are prefilled."""
    with Harness(llama[0], max_running_requests=80) as engine:
        replies = engine.generate(random_prompts(*[2] * (MAX_CHUNKS + 6)), 3)
    for reply in replies:
        assert_matches_oracle(llama[1], reply)


def test_a_prompt_that_is_cached_to_its_end_computes_its_last_page_again(llama, engine):
    replies = [engine.generate(random_prompts(48, seed=3))[0] for _ in range(2)]
    assert [reply.prefill.cached_tokens for reply in replies] == [0, 32]
    assert_matches_oracle(llama[1], replies[1])


def test_a_prefix_that_is_evicted_while_its_request_waits_is_matched_at_admission(llama, engine):
    wanted, evicting = random_prompts(100, 280, seed=4)
    assert engine.flush()
    engine.generate([wanted], 1)
    replies = engine.generate([evicting, wanted], 8)
    assert replies[1].prefill.cached_tokens == 32  # What the pool of 320 had room for beside the other.
    for reply in replies:
        assert_matches_oracle(llama[1], reply)


def test_an_aborted_prompt_leaves_only_written_pages_and_a_flush_none(llama, engine):
    (prompt,) = random_prompts(300, seed=2)
    request = engine.request(prompt)
    engine.send_when(lambda step: step.load.running, Abort((request.key,)))
    (aborted,), (retried,) = engine.run([request]), engine.generate([prompt])
    assert (aborted.finish.reason, aborted.tokens) == ("abort", [])
    assert retried.prefill.cached_tokens == 2 * 32  # The chunk that had ended, and the one in flight.
    assert_matches_oracle(llama[1], retried)

    assert engine.flush()
    assert engine.generate([prompt])[0].prefill.cached_tokens == 0


def test_between_chunks_the_engine_is_not_idle(llama, engine):
    engine.send_when(lambda step: step.load.running, Control(0, FlushCache()))
    (reply,) = engine.submit([engine.request(*random_prompts(300, seed=5))])
    while not isinstance(event := engine.next_event(), ControlDone):
        pass
    assert event.error and not reply.tokens
    while not reply.finish:
        engine.next_event()
    assert engine.load.used_tokens == 0
    assert_matches_oracle(llama[1], reply)


def test_a_request_that_would_outgrow_the_pool_ends_alone_and_is_never_queued(llama, engine):
    hopeless, fitting = engine.run([engine.request([5] * 300, 22), engine.request([6] * 300, 20)])
    assert (hopeless.finish.reason, hopeless.tokens) == ("error", [])
    assert "KV pool" in hopeless.finish.message
    assert_matches_oracle(llama[1], fitting)


def test_sizes_far_beyond_any_use(llama):
    with Harness(llama[0], device="cpu", chunked_prefill_size=10**12) as engine:
        assert_matches_oracle(llama[1], *engine.generate([[5, 6]]))
    with pytest.raises(StartError, match="lower --page-size"), Harness(llama[0], device="cpu", page_size=2**30):
        pass


def test_a_pool_size_that_is_too_small_is_told_the_least_that_serves(llama):
    least = 2 * 16 * (2 * 2 * 2 * 16 * 4)  # A page of 16 tokens, and the scratch page.
    with pytest.raises(StartError) as refusal, Harness(llama[0], device="cpu", kv_cache_memory_bytes=least - 1):
        pass
    assert str(refusal.value) == (
        f"--kv-cache-memory-bytes {least - 1} is less than the {least} bytes of the smallest KV pool; "
        "raise it, or lower --page-size."
    )
    with Harness(llama[0], device="cpu", kv_cache_memory_bytes=least) as engine:
        assert engine.info.max_total_tokens == 16
        assert_matches_oracle(llama[1], *engine.generate([[5, 6]]))


def test_mem_fraction_static_is_the_share_for_weights_and_pool(llama, monkeypatch):
    monkeypatch.setattr("aserve.engine.startup.start.free_bytes", lambda device, ranks: 4 << 20)
    weights, token_bytes = sum(p.nbytes for p in llama[1].parameters()), 2 * 2 * 2 * 16 * 4
    with Harness(llama[0], device="cpu", mem_fraction_static=0.5) as engine:
        assert 0 <= ((2 << 20) - weights) // token_bytes - engine.info.max_total_tokens < 32
    with (
        pytest.raises(StartError, match="raise --mem-fraction-static"),
        Harness(llama[0], device="cpu", mem_fraction_static=0.1),
    ):
        pass
