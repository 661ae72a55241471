"""A device that only tracks whose KV each slot holds, and a model whose next token is a hash of its context."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from aserve.engine.in_flight import InFlightStep
from aserve.engine.input_buffers import logits_indices
from aserve.kernels.recurrent.state import LIVE, SOURCE
from aserve.scheduling.cache.config import CacheConfig
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.cache.pages import NO_PAGE
from aserve.scheduling.cache.recurrent import NUM_SLOTS
from aserve.scheduling.step_scheduler import StepScheduler

PAGE, VOCABULARY, STOP, DRAFTS = 4, 5, 0, 3
FULL = (None,)


def make_scheduler(capacity, windows=FULL, *, state_pages=0, requests_in_windows=1, reuse_prefixes=True, **options):
    """The pool is the smallest that has this capacity, unless it is to hold more requests' windows."""
    drafts = DRAFTS if options.get("draft_policy") else 0
    config = CacheConfig(PAGE, windows, options["prefill_budget"], drafts, state_pages)
    cache = CacheManager(config, config.pool_pages(capacity, requests_in_windows), capacity, reuse_prefixes)
    return StepScheduler(cache, **options)


def next_token(adapter, context):
    return hash((adapter, *context)) % VOCABULARY


class TrackingDevice:
    """A slot holds its cache group and the whole context that its KV came from, so reading a wrong one always shows.

    A request's seed stands for an adapter: something beside the tokens that decides the KV.
    """

    def __init__(self, rng, rows, speculating, windows=FULL, state_pages=0):
        self.rng, self.speculating, self.windows = rng, speculating, windows
        self.tables, self.slots, self.inits = [{} for _ in range(len(windows) + bool(state_pages))], {}, {}
        self.state_pages = state_pages
        self.next_tokens = np.zeros((rows + 1, DRAFTS + 1), np.int32)
        self.positions = [0] * (rows + 1)

    def slot(self, group, row, position):
        page = self.tables[group][row, position // PAGE]
        assert page != NO_PAGE
        return page, position % PAGE

    def launch(self, step):
        self.edit_tables(step)
        fed = [self.write(*token) for token in self.tokens_of(step)]
        if self.state_pages:
            self.advance_states(step, fed)
        for (row, position, context), (group, window) in itertools.product(fed, enumerate(self.windows)):
            for key in range(max(position + 1 - (window or position + 1), 0), position + 1):
                assert self.slots[self.slot(group, row, key)] == (group, self.inits[row].seed, context[: key + 1])
        full_groups = [group for group, window in enumerate(self.windows) if window is None]
        for (first, end, shared), group in itertools.product(step.common_prefixes, full_groups):
            prefixes = {tuple(self.slot(group, row, p) for p in range(shared)) for row, _, _ in fed[first:end]}
            # Groups evict apart, so beyond the first, by whose pages prefixes are found, the same KV may be in copies.
            assert len({tuple(map(self.slots.get, prefix)) for prefix in prefixes} if group else prefixes) == 1
            assert all(shared <= position for _, position, _ in fed[first:end])

        samples = iter([fed[index] for index in logits_indices(step)])
        drawn = [self.accept(list(itertools.islice(samples, count)), step.num_drafts) for count in step.sample_counts]
        drawn = np.array(list(itertools.chain(*drawn)), np.int32)
        host = SimpleNamespace(wait=lambda: 0.0, tokens=drawn, logprobs=np.zeros(len(drawn)))
        return InFlightStep(step, host, None, next_tokens=torch.tensor(self.next_tokens) if self.speculating else None)

    def run_control(self, control):
        return None

    def state_slots(self, row, slot):
        """Every token slot of a state's pages, since it overwrites any KV there."""
        first = NUM_SLOTS + slot * self.state_pages
        return [(self.tables[-1][row, first + part], at) for part in range(self.state_pages) for at in range(PAGE)]

    def advance_states(self, step, fed):
        """As in the kernels, a step's requests run side by side, and a decode's state takes in only its first token."""
        writes, table = {}, self.tables[-1]
        for entry, (end, count) in enumerate(zip(itertools.accumulate(step.counts), step.counts, strict=True)):
            (row, start, _), context = fed[end - count], fed[end - 1][2]
            adapter, is_decode = self.inits[row].seed, entry < step.num_decodes
            source = SOURCE.value if not is_decode and table[row, SOURCE.value] == start else LIVE.value
            if start:
                ((kind, owner, covered),) = {self.slots[at] for at in self.state_slots(row, source)}
                assert (kind, owner, covered) == ("state", adapter, context[: len(covered)])
                assert 0 <= start - len(covered) <= DRAFTS * is_decode
            stops = {LIVE.value: start + 1 if is_decode else start + count}
            stops |= {slot: table[row, slot] for slot in range(LIVE.value) if not is_decode}
            for slot, stop in stops.items():
                for at in self.state_slots(row, slot) if start < stop <= start + count else ():
                    assert writes.setdefault(at, state := ("state", adapter, context[:stop])) is state
        self.slots.update(writes)

    def edit_tables(self, step):
        for init in step.admitted:
            self.inits[init.row] = init
            self.tables = [{at: page for at, page in table.items() if at[0] != init.row} for table in self.tables]
        for table, edits in zip(self.tables, step.page_edits, strict=True):
            entries = list(zip(edits[0::3], edits[1::3], strict=True))
            assert len(set(entries)) == len(entries)  # The real device applies them in no order.
            table.update(zip(entries, edits[2::3], strict=True))

    def tokens_of(self, step):
        prompt_tokens = iter(np.frombuffer(step.prompt_tokens, np.int32).tolist())
        for entry, (row, start, count) in enumerate(zip(step.rows, step.starts, step.counts, strict=True)):
            for depth in range(count):
                if entry < step.num_decodes:
                    yield row, self.positions[row] + depth, int(self.next_tokens[row, depth])
                else:
                    yield row, start + depth, next(prompt_tokens)

    def write(self, row, position, token):
        assert position < self.inits[row].max_length - 1  # The last token is never computed.
        context = (*(self.slots[self.slot(0, row, position - 1)][2] if position else ()), token)
        for group in range(len(self.windows)):
            self.slots[self.slot(group, row, position)] = (group, self.inits[row].seed, context)
        return row, position, context

    def accept(self, samples, drafts):
        adapter = self.inits[samples[0][0]].seed
        drawn, kept = [next_token(adapter, context) for _, _, context in samples], 0
        while kept + 1 < len(samples) and drawn[kept] == samples[kept + 1][2][-1]:
            kept += 1
        row, position, context = samples[kept]
        guess = [*context, drawn[kept]]
        for _ in range(drafts):
            guess.append(next_token(adapter, guess) if self.rng.random() < 0.7 else self.rng.randrange(VOCABULARY))
        self.next_tokens[row, : drafts + 1], self.positions[row] = guess[len(context) :], position + 1
        return drawn


def expected_output(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_new_tokens):
        tokens.append(next_token(request.sampling.seed, tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]
