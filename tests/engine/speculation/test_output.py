"""Drafts never change the output, whatever they meet."""

import collections
import copy

import pytest
import torch

from aserve.messages import Abort, LogprobParams
from tests.engine.speculation.pairs import ALGORITHMS, FAVOURITES, RECIPES, accepted, assert_same, make_pair
from tests.harness import assert_matches_oracle, random_prompts
from tests.models.quantized import LAYOUTS, quantize_checkpoint
from tests.tiny import oracle_logprobs

ON_CPU = {"device": "cpu"}


def check_against_oracle(pair, replies, least_accepted=10):
    for reply in replies:
        assert_matches_oracle(pair.model, reply)
    assert accepted(replies) >= least_accepted


def check_against_plain(pair, traffic, tolerance=1e-3, **settings):
    with pair.plain(**ON_CPU, **settings) as engine:
        expected = traffic(engine)
    with pair.drafting(**ON_CPU, **settings) as engine:
        replies = traffic(engine)
    assert_same(replies, expected, tolerance)
    assert accepted(replies) >= 10
    return replies


@pytest.mark.parametrize(
    ("name", "overlap"), [(name, True) for name in RECIPES] + [(name, False) for name in ALGORITHMS]
)
def test_chunks_preemption_and_prefix_hits(pairs, name, overlap):
    pair, (shared, *endings) = pairs(name), random_prompts(19, 1, 4, 9)
    sizes = {"chunked_prefill_size": 13, "max_total_tokens": 200, "page_size": 4}
    with pair.drafting(disable_overlap_schedule=not overlap, **sizes, **ON_CPU) as engine:
        replies = engine.generate([shared + ending for ending in endings], 105, logprob_params=LogprobParams())
        # These hit pages that held rejected drafts.
        again = engine.generate([[*replies[-1].request.prompt, *replies[-1].tokens[:count]] for count in (105, 50)], 6)
        assert engine.load.used_tokens == 0
    assert any(reply.finish.retractions for reply in replies)
    assert [reply.prefill.cached_tokens for reply in again] == [132, 76]
    check_against_oracle(pair, replies + again, 50)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_end_of_the_context_and_of_the_pool(pairs, name):
    with pairs(name).drafting(context_length=48, max_total_tokens=48, speculative_num_steps=5, **ON_CPU) as engine:
        prompts = random_prompts(1, 20, 41, 44, 45, 46, 47, 48)
        replies = engine.run([engine.request(prompt, 48 - len(prompt)) for prompt in prompts])
    check_against_oracle(pairs(name), replies)


def test_drafting_ends_with_the_context_of_a_standalone_draft(pairs, tmp_path):
    pair = pairs("STANDALONE")
    brief = copy.deepcopy(pair.draft)
    brief.config.max_position_embeddings = 32
    brief.save_pretrained(tmp_path)
    with pair.drafting(speculative_draft_model_path=str(tmp_path), **ON_CPU) as engine:
        crossing, beyond = engine.generate(random_prompts(8, 32), 60)
    check_against_oracle(pair, [crossing, beyond])
    assert accepted([crossing]) < 32 - 8
    assert accepted([beyond]) == 0


@pytest.mark.parametrize(
    ("algorithm", "family"),
    [
        ("NGRAM", "mistral"),
        ("EAGLE", "qwen2"),
        ("EAGLE3", "mistral"),
        ("STANDALONE", "gemma2"),
        ("STANDALONE", "deepseek_v2"),
        ("NGRAM", "minicpm3"),
        ("EAGLE", "deepseek_v2"),
        ("EAGLE3", "deepseek_v2"),
    ],
)
def test_windows_and_latent_attention(tmp_path, algorithm, family):
    pair = make_pair(tmp_path, **RECIPES[algorithm], family=family)
    with pair.drafting(chunked_prefill_size=40, **ON_CPU) as engine:
        check_against_oracle(
            pair, engine.generate(random_prompts(15, 23, 70), 30, logprob_params=LogprobParams(prompt_start=0))
        )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_sampling_options_logprobs_and_stops(pairs, name):
    first, second = FAVOURITES
    options = [
        {"frequency_penalty": 0.4, "presence_penalty": 0.5},
        {"repetition_penalty": 1.3},
        {"logit_bias": ((first, 1.5), (7, 3.0))},
        *({"min_new_tokens": least, "stop_token_ids": frozenset({second})} for least in (5, 6, 7)),
        {"logprob_params": LogprobParams(top=3, token_ids=(5, first), prompt_start=0)},
        {"temperature": 1.0, "seed": 1},
        {
            "temperature": 0.7,
            "top_k": 5,
            "top_p": 0.9,
            "min_p": 0.01,
            "seed": 2,
            "logprob_params": LogprobParams(top=2),
        },
        {},
    ]

    def traffic(engine):
        prompts = random_prompts(*range(5, 5 + len(options)))
        return engine.run([engine.request(prompt, 24, **own) for prompt, own in zip(prompts, options, strict=True)])

    check_against_plain(pairs(name), traffic, chunked_prefill_size=20)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_budget_and_stop_inside_an_accepted_run(pairs, name):
    """When it is so hot that the shared noise decides, a draft model is nearly always right, and tokens differ."""

    def traffic(engine):
        (prompt,), requests = random_prompts(18), []
        for options in ({}, {"temperature": 200.0, "seed": 5}):
            (whole,) = engine.generate([prompt], 12, **options)
            requests += [engine.request(prompt, budget, **options) for budget in range(10)]
            requests += [engine.request(prompt, 12, stop_token_ids={stop}, **options) for stop in set(whole.tokens)]
        return engine.run(requests)

    for reply in check_against_plain(pairs(name), traffic):
        chosen = reply.request.sampling
        if chosen.stop_token_ids:
            assert chosen.stop_token_ids == {reply.tokens[-1]} - set(reply.tokens[:-1])
        else:
            assert len(reply.tokens) == chosen.max_new_tokens


@pytest.mark.parametrize("name", ALGORITHMS)
def test_aborts_harm_no_other_request(pairs, name):
    with pairs(name).drafting(max_running_requests=3, chunked_prefill_size=16, page_size=4, **ON_CPU) as engine:
        prompts = random_prompts(6, 9, 40, 11)
        doomed = engine.submit([engine.request(prompt, 400, presence_penalty=0.1) for prompt in prompts[:2]])
        replies = engine.submit([engine.request(prompt, 30) for prompt in prompts[2:]])
        for reply in doomed:
            while len(reply.tokens) < 12:
                engine.next_event()
            engine.thread.send(Abort((reply.request.key,)))
        while not all(reply.finish for reply in doomed + replies):
            engine.next_event()
        replies += engine.generate([[*reply.request.prompt, *reply.tokens] for reply in doomed], 4)
        assert engine.load.used_tokens == 0
    assert [reply.finish.reason for reply in doomed] == ["abort"] * 2
    assert all(reply.prefill.cached_tokens >= 16 for reply in replies[2:])
    check_against_oracle(pairs(name), replies)


def short_traffic(engine):
    return engine.generate(random_prompts(5, 18, 33), 20)


@pytest.mark.parametrize("setting", [{"quantization": "w8a8_int8"}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_8_bits_by_flag(pairs, name, setting):
    """A value that rounds the other way changes logprobs by far more than float32's own error."""
    check_against_plain(pairs(name), short_traffic, tolerance=0.5, **setting)


@pytest.mark.parametrize(
    ("name", "layout"), [("NEXTN", "block fp8"), ("NEXTN export", "channel int8"), ("STANDALONE", "channel int8")]
)
def test_drafts_stored_in_8_bits(tmp_path, name, layout):
    pair = make_pair(tmp_path, **RECIPES[name])
    folder = tmp_path / "draft" if name != "NEXTN" else pair.folder
    if name == "NEXTN export":
        (folder / "nextn_layer_parameters.safetensors").rename(folder / "model.safetensors")
        (folder / "model.safetensors.index.json").unlink()
    quantize_checkpoint(folder, LAYOUTS[layout], skipped=r".*eh_proj")
    check_against_plain(pair, short_traffic, tolerance=0.5 if name == "NEXTN" else 1e-3)


def test_triton_back_end(tmp_path):
    """One small layer, since the interpreter is slow."""
    pair = make_pair(tmp_path, "STANDALONE", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    with pair.drafting(attention_backend="triton", speculative_num_steps=2) as engine:
        assert engine.info.plan["attention"][0]["backend"] == "triton"
        check_against_oracle(pair, engine.generate(random_prompts(3, 40), 7), 4)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_torch_compile_keeps_the_output_and_the_drafts(pairs, name):
    with pairs(name).drafting(**ON_CPU) as engine:
        eager = engine.generate(random_prompts(9), 30)
    with pairs(name).drafting(enable_torch_compile=True, **ON_CPU) as engine:
        compiled = engine.generate(random_prompts(9), 30)
    check_against_oracle(pairs(name), compiled, 5)
    assert compiled[0].steps == eager[0].steps


def test_sampled_tokens_have_the_targets_distribution(tmp_path):
    """The second and third tokens come from drafts or their rejection. Of the first three there are 27 outcomes."""
    pair, (prompt,), count = make_pair(tmp_path, "STANDALONE", noise=0.02), random_prompts(5), 600
    with pair.drafting(max_running_requests=64, disable_overlap_schedule=True, **ON_CPU) as engine:
        replies = engine.run([engine.request(prompt, 4, temperature=0.8, top_k=3, seed=seed) for seed in range(count)])
    assert 0.3 * count < accepted(replies) < 1.7 * count

    chances = {(): 1.0}
    for _ in range(3):
        earlier, chances = chances, {}
        for tokens, chance in earlier.items():
            logprobs, following = oracle_logprobs(pair.model, [*prompt, *tokens])[-1].topk(3)
            for token, share in zip(following.tolist(), (logprobs / 0.8).softmax(0).tolist(), strict=True):
                chances[*tokens, token] = chance * share
    seen = collections.Counter(tuple(reply.tokens[:3]) for reply in replies)
    assert seen.keys() <= chances.keys()
    misfit = sum((seen[tokens] - count * chance) ** 2 / (count * chance) for tokens, chance in chances.items())
    assert torch.special.gammaincc(torch.tensor(26 / 2), torch.tensor(misfit / 2)) > 0.01  # Pearson's p-value.
