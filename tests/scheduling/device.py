"""A device that only tracks whose KV each slot holds, and a model whose next token is a hash of its context."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from aserve.engine.in_flight import InFlightStep

PAGE, VOCABULARY, STOP, DRAFTS = 4, 5, 0, 3


def next_token(context):
    return hash(tuple(context)) % VOCABULARY


class TrackingDevice:
    """A slot holds the whole context that its KV was computed from, so reading a wrong one always shows."""

    def __init__(self, rng, rows, speculating):
        self.rng, self.speculating = rng, speculating
        self.table, self.slots, self.ends = {}, {}, {}
        self.upcoming = np.zeros((rows + 1, DRAFTS + 1), np.int32)
        self.positions = [0] * (rows + 1)

    def slot(self, row, position):
        return self.table[row, position // PAGE], position % PAGE

    def launch(self, step):
        for sequence in step.admitted:
            self.table = {place: page for place, page in self.table.items() if place[0] != sequence.row}
            self.ends[sequence.row] = sequence.max_length - 1  # The last token is never computed.
        edits = step.page_edits
        self.table.update(zip(zip(edits[0::3], edits[1::3], strict=True), edits[2::3], strict=True))
        tokens, fed = iter(step.tokens), []
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for position, token in zip(range(start, start + count), tokens, strict=False):
                if token < 0:
                    position, token = self.positions[row] - 1 - token, int(self.upcoming[row, -1 - token])
                assert position < self.ends[row]
                context = (*(self.slots[self.slot(row, position - 1)] if position else ()), token)
                self.slots[self.slot(row, position)] = context
                fed.append((row, position, context))
        for row, position, context in fed:
            assert all(self.slots[self.slot(row, p)] == context[: p + 1] for p in range(position + 1))
        for first, end, shared in step.common_prefixes:
            assert len({tuple(self.slot(row, p) for p in range(shared)) for row, _, _ in fed[first:end]}) == 1
            assert all(shared <= position for _, position, _ in fed[first:end])

        samples = iter([fed[offset] for offset in step.sample_offsets])
        drawn = [self.accept(list(itertools.islice(samples, count)), step.drafts) for count in step.sample_counts]
        drawn = np.array(list(itertools.chain(*drawn)), np.int32)
        lane = SimpleNamespace(wait=lambda: 0.0, tokens=drawn, logprobs=np.zeros(len(drawn)))
        return InFlightStep(step, lane, None, upcoming=torch.tensor(self.upcoming) if self.speculating else None)

    def accept(self, samples, drafts):
        drawn, kept = [next_token(context) for _, _, context in samples], 0
        while kept + 1 < len(samples) and drawn[kept] == samples[kept + 1][2][-1]:
            kept += 1
        row, position, context = samples[kept]
        guess = [*context, drawn[kept]]
        for _ in range(drafts):
            guess.append(next_token(guess) if self.rng.random() < 0.7 else self.rng.randrange(VOCABULARY))
        self.upcoming[row, : drafts + 1], self.positions[row] = guess[len(context) :], position + 1
        return drawn


def expected_output(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_new_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]
