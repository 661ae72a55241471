"""Tiny targets with drafts that they often accept."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.engine.speculation.heads import Eagle, Eagle3, NemotronMtp, NextN, QwenMtp
from tests.harness import Harness
from tests.tiny import save_tiny_model

FAVOURITES = (100, 101)


class Pair(NamedTuple):
    folder: Path
    model: Any
    draft: Any
    settings: dict

    def drafting(self, **settings):
        return Harness(self.folder, **{"disable_speculative_backoff": True, **self.settings, **settings})

    def plain(self, **settings):
        return Harness(self.folder, **settings)


def favour(head, first, second):
    """Makes one of two tokens the likeliest nearly always, so that even a random head guesses half of them."""
    head[first] *= 20
    head[second] = -head[first]


def make_erratic(model):
    """Turns the choice between the favourites away from all that steady texts have in common, so none gets stuck."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(FAVOURITES[0], FAVOURITES[1] + 1, (16, 80), generator=generator)
    tokens[:, :30] = torch.randint(model.config.vocab_size, (16, 30), generator=generator)
    for layer in model.model.layers:
        for name, tensor in layer.named_parameters():
            if name in ("self_attn.q_proj.weight", "self_attn.q_b_proj.weight"):
                tensor.mul_(4)  # Sharp attention depends on positions.
    states = model.model(tokens).last_hidden_state[:, 30:].flatten(0, 1)
    common, row = torch.linalg.svd(states, full_matrices=False).Vh[:12], model.lm_head.weight[FAVOURITES[0]]
    row -= common.T @ (common @ row)


@torch.no_grad()
def make_pair(root, algorithm, family="llama", export=True, head_options=None, noise=0.002, **shape):
    folder, draft_folder = root / "target", root / "draft"
    model = save_tiny_model(folder, family, **shape)
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(draft_folder)}
    if algorithm != "STANDALONE":
        make_erratic(model)
        favour(model.lm_head.weight, *FAVOURITES)
        model.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        draft = _make_draft(model, algorithm, head_options or {}, noise)
    if algorithm == "STANDALONE":
        draft.save_pretrained(draft_folder)
    elif draft is not None and export:
        draft.save(draft_folder)
    else:
        del settings["speculative_draft_model_path"]
        if draft is not None:
            draft.add_to(folder)
    return Pair(folder, model, draft, settings)


def _make_draft(model, algorithm, options, noise):
    if algorithm == "NGRAM":
        return None
    if algorithm == "STANDALONE":
        draft = copy.deepcopy(model)
        for tensor in draft.parameters():
            tensor.add_(noise * torch.randn_like(tensor))
        return draft
    family = model.config.model_type
    kind = Eagle3 if algorithm == "EAGLE3" else NextN if family.startswith(("deepseek_v3", "glm")) else Eagle
    if algorithm == "NEXTN" and kind is Eagle:
        kind = NemotronMtp if family == "nemotron_h" else QwenMtp
    draft = kind(model, **options).randomize()
    if kind is Eagle3:
        favour(draft.lm_head.weight, *map(draft.ids.tolist().index, FAVOURITES))
    else:  # Leaning towards the state before, it tends to repeat a token, as the target does.
        join = draft.layer.eh_proj if kind is NextN else draft.fc
        join.weight[:, model.config.hidden_size :].diagonal().add_(1.5)
    return draft


RECIPES = {
    "NGRAM": {"algorithm": "NGRAM"},
    "STANDALONE": {"algorithm": "STANDALONE"},
    "EAGLE": {"algorithm": "EAGLE"},
    "EAGLE3": {"algorithm": "EAGLE3", "num_hidden_layers": 4, "head_options": {"layer_ids": [0, 2, 1]}},
    "NEXTN": {"algorithm": "NEXTN", "family": "deepseek_v3", "export": False},
    "NEXTN export": {"algorithm": "NEXTN", "family": "deepseek_v3"},
    "EAGLE naming an export": {"algorithm": "EAGLE", "family": "deepseek_v3"},
}
ALGORITHMS = ["NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN"]


def accepted(replies):
    """Drafts that became output. A reply's every step gives one token of its own."""
    return sum(len(reply.tokens) - reply.steps for reply in replies)


def assert_same(actual, expected, tolerance=1e-3):
    def figures(reply):
        scores = [*reply.prefill.logprobs, *reply.logprobs]
        pairs = [pair for score in scores for pair in (score[:2], *score.top, *score.requested)]
        return torch.tensor([logprob for _, logprob in pairs])

    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.finish.reason) == (theirs.tokens, theirs.finish.reason)
        assert [score.token for score in ours.logprobs] == ours.tokens
        torch.testing.assert_close(figures(ours), figures(theirs), atol=tolerance, rtol=0)
