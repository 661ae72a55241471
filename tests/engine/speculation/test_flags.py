"""What the flags come to, and which drafts are refused."""

import shutil

import pytest

from aserve.errors import StartError
from tests.engine.speculation.pairs import accepted
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import edit_config
from tests.tiny import save_tiny_model


def refusal(folder, algorithm, draft=None):
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft and str(draft)}
    with pytest.raises(StartError) as caught, Harness(folder, device="cpu", **settings):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "field"),
    [(name, field) for name in ("EAGLE", "EAGLE3", "NEXTN export") for field in ("hidden_size", "vocab_size")]
    + [("STANDALONE", "vocab_size")],
)
def test_a_draft_of_another_width_or_vocabulary(pairs, tmp_path, name, field):
    pair = pairs(name)
    draft = shutil.copytree(pair.settings["speculative_draft_model_path"], tmp_path / "other")
    edit_config(draft, **{field: 128})
    assert f"{draft} has a {field} of 128" in refusal(pair.folder, pair.settings["speculative_algorithm"], draft)


def test_flags_that_do_not_go_together(pairs):
    llama, head = pairs("EAGLE").folder, pairs("EAGLE").settings["speculative_draft_model_path"]
    assert "needs --speculative-algorithm" in refusal(llama, None, head)
    assert "EAGLE3 needs --speculative-draft-model-path" in refusal(llama, "EAGLE3")
    assert "NGRAM uses no model" in refusal(llama, "NGRAM", head)
    assert "is a llama" in refusal(llama, "NEXTN")
    assert "holds no prediction layer" in refusal(pairs("NEXTN export").folder, "NEXTN")


def test_a_draft_of_another_kind(pairs):
    eagle, eagle3 = (pairs(name).settings["speculative_draft_model_path"] for name in ("EAGLE", "EAGLE3"))
    for target, algorithm, draft, cause in [
        ("EAGLE3", "EAGLE", eagle3, "fc.weight has the shape"),
        ("EAGLE", "EAGLE3", eagle3, "the model has 2 layers"),
        ("EAGLE", "STANDALONE", eagle, "lacks the tensor"),
    ]:
        message = refusal(pairs(target).folder, algorithm, draft)
        assert f"The draft {draft}" in message and cause in message


def test_a_whole_model_is_no_head(pairs, tmp_path):
    save_tiny_model(tmp_path, "gemma2")
    assert "not an EAGLE head" in refusal(pairs("EAGLE").folder, "EAGLE", tmp_path)


@pytest.mark.parametrize(("steps", "tokens", "drafts"), [(None, None, 3), (5, 8, 5), (5, 3, 2), (None, 2, 1)])
def test_the_length_of_chains(pairs, steps, tokens, drafts):
    flags = {"speculative_num_steps": steps, "speculative_num_draft_tokens": tokens, "speculative_eagle_topk": 4}
    with pairs("STANDALONE").drafting(device="cpu", **flags) as engine:
        assert "a top-k of 4 runs as 1" in engine.info.plan["speculation"]
        (reply,) = engine.submit([engine.request([5, 6], 14)])
        counts = []
        while not reply.finish:
            counts += [output.drafted for output in engine.next_event().outputs]
    assert max(counts) == drafts
    assert_matches_oracle(pairs("STANDALONE").model, reply)


@pytest.mark.parametrize("spare", [-4, 4])
def test_a_standalone_draft_of_another_family_with_other_padding(pairs, tmp_path, spare):
    save_tiny_model(tmp_path, "qwen2", vocab_size=512 + spare, hidden_size=32)
    with pairs("STANDALONE").drafting(speculative_draft_model_path=str(tmp_path), device="cpu") as engine:
        assert_matches_oracle(pairs("STANDALONE").model, *engine.generate([[511, *random_prompts(20)[0], 510]], 8))
        hot = engine.generate([[511]], 20, temperature=100.0)  # The shared noise decides, so the two agree.
    assert accepted(hot) > 5
