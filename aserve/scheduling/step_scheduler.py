"""Decides each step: who decodes, who gets prompt chunks, who is admitted and who is retracted (preempted)."""

import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from aserve.scheduling.cache.manager import CacheManager, Hit
from aserve.scheduling.common_prefix import sort_by_common_prefix
from aserve.scheduling.draft_length import DraftLengthPolicy
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import MAX_CHUNKS, PromptLogprobs, RowInit, Step

_HEADROOM_TOKENS = 64  # Admission leaves each running request this much to grow, so that it is not undone at once.


class Scheduled(NamedTuple):
    step: Step
    sequences: list[Sequence]  # One for each of the step's entries.


class StepScheduler:
    """First come, first served. So at most one running request is still in its prompt, and it is the youngest."""

    def __init__(
        self,
        cache: CacheManager,
        *,
        max_requests: int,
        prefill_budget: int,
        mixed_tokens: int | None = None,
        split_prompts: bool = True,
        draft_policy: DraftLengthPolicy | None = None,
        seed: int = 0,
    ) -> None:
        """`mixed_tokens` bounds a step that holds decodes, and so how long prompts can hold up a stream."""
        self.cache = cache
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self._free_rows = list(range(max_requests, 0, -1))
        self._prefill_budget = prefill_budget
        self._mixed_tokens = mixed_tokens
        self._split_prompts = split_prompts
        self._seeds = np.random.default_rng(seed)
        self._draft_policy = draft_policy
        self._lookahead = draft_policy.max_drafts if draft_policy else 0  # Drafting writes KV past a step's own tokens.
        self._num_drafts = 0  # How many the last step made.
        self._last_chunked: list[Sequence] = []
        self._last_decodes: list[Sequence] = []
        self._last_order: tuple[list[Sequence], list[tuple[int, int, int]]] = ([], [])

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.key] = sequence

    def find(self, key: int) -> Sequence | None:
        return self.running.get(key) or self.waiting.get(key)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row:
            self._release(sequence)
        else:
            del self.waiting[sequence.request.key]

    def reset_prefix_cache(self) -> None:
        """Running requests keep their pages, but publish none from now on."""
        self.cache.pool.clear_prefix_cache()
        for sequence in self.running.values():
            sequence.may_publish = False

    def record_drafts(self, accepted: int, rejected: int) -> None:
        if self._draft_policy:
            self._draft_policy.record(accepted, rejected)

    def schedule(self) -> Scheduled | None:
        for sequence in self._last_chunked:  # A chunk may pass many pages at once. Decodes are trimmed as they grow.
            if sequence.row:
                self.cache.trim(sequence)
        if self._draft_policy and not self._draft_policy.allows(len(self.running)):
            self._num_drafts = 0

        scheduled = step, sequences = Scheduled(Step(), [])
        decodes, prefill = self._make_room_for_running()
        (self._add_verifying if self._num_drafts else self._add_decodes)(scheduled, decodes)
        step.num_decodes = step.num_sampled = len(decodes)

        budget = self._prefill_budget
        if decodes and self._mixed_tokens:
            budget = min(budget, max(self._mixed_tokens - step.num_tokens, self._mixed_tokens // 2))
        if prefill:
            budget = self._add_chunk(scheduled, prefill, budget)
        if self.waiting and self._free_rows:
            self._admit(scheduled, budget)
        self._last_chunked = sequences[step.num_decodes :]
        if not sequences:
            return None

        step.page_edits = self.cache.take_page_edits()
        step.num_drafts = self._num_drafts = self._choose_num_drafts()
        return scheduled

    def _choose_num_drafts(self) -> int:
        policy = self._draft_policy
        if policy and any(len(sequence.tokens) < policy.context_length for sequence in self.running.values()):
            return policy.drafts_for(len(self.running))
        return 0

    def _make_room_for_running(self) -> tuple[list[Sequence], Sequence | None]:
        """Returns those that decode, now with room for their next tokens, and the one that is still in its prompt."""
        decodes, prefill = [], None
        ahead = 1 + self._num_drafts + self._lookahead
        for sequence in list(self.running.values()):
            if not sequence.row or len(sequence.tokens) + sequence.in_flight >= sequence.max_length:
                continue  # It has just been retracted, or the step in flight may finish it.
            end = sequence.num_computed + ahead
            if not sequence.decoding:
                prefill = sequence
            elif end <= sequence.num_allocated or self._grow(sequence, end):
                decodes.append(sequence)
        return decodes, prefill

    def _grow(self, sequence: Sequence, end: int) -> bool:
        """Retracts the youngest until there is room. The oldest always advances, since it fits the pool alone."""
        self.cache.trim(sequence)
        while not self.cache.allocate(sequence, end):
            youngest = next(reversed(self.running.values()))
            self._release(youngest)
            youngest.retractions += 1
            self.add(youngest)
            self.waiting.move_to_end(youngest.request.key, last=False)
            if youngest is sequence:
                return False
        return True

    def _add_decodes(self, scheduled: Scheduled, decodes: list[Sequence]) -> None:
        if decodes != self._last_decodes:
            self._last_decodes, self._last_order = decodes, sort_by_common_prefix(decodes, self.cache)
        step, sequences = scheduled
        decodes, step.common_prefixes = self._last_order
        sequences += decodes
        step.rows = [sequence.row for sequence in decodes]
        step.starts = [sequence.num_computed for sequence in decodes]
        step.counts = [1] * len(decodes)
        for sequence in decodes:
            sequence.num_computed += 1
            sequence.in_flight += 1

    def _add_verifying(self, scheduled: Scheduled, decodes: list[Sequence]) -> None:
        """Each decode is a run of its newest token and its drafts, which all share its context."""
        assert self._draft_policy
        self._last_decodes, self._last_order = [], ([], [])
        step, offset = scheduled.step, 0
        for sequence in decodes:
            end = min(sequence.max_length, self._draft_policy.context_length)
            count = max(min(1 + self._num_drafts, end - len(sequence.tokens) - sequence.in_flight), 1)
            if count > 1:
                step.common_prefixes.append((offset, offset + count, len(sequence.tokens) - 1))
            self._add_entry(scheduled, sequence, count)
            sequence.in_flight += count
            offset += count

    def _admit(self, scheduled: Scheduled, budget: int) -> None:
        """Nothing passes a request that does not fit yet, so none starves."""
        headroom = sum(self._headroom(sequence, sequence.num_allocated) for sequence in self.running.values())
        while self.waiting and self._free_rows and budget and scheduled.step.num_chunks < MAX_CHUNKS:
            sequence = next(iter(self.waiting.values()))
            if sequence.in_flight:  # It was retracted, and its last token has yet to land.
                return
            length = len(sequence.tokens)
            hit = self.cache.find_hit(sequence, min(length - 1, sequence.next_prompt_logprob))
            headroom += self._headroom(sequence, length + self._lookahead)
            if self.running and not self.cache.can_admit(sequence, hit, length + self._lookahead, headroom):
                return
            if not self._split_prompts and length - hit.length > budget:
                return
            self._start(scheduled.step, sequence, hit)
            budget = self._add_chunk(scheduled, sequence, budget)

    def _headroom(self, sequence: Sequence, allocated: int) -> int:
        """The pages, in each cache group, that its next tokens will take."""
        soon = len(sequence.tokens) + _HEADROOM_TOKENS
        return max(self.cache.pages_until(sequence, soon) - self.cache.pages_until(sequence, allocated), 0)

    def _start(self, step: Step, sequence: Sequence, hit: Hit) -> None:
        request, sampling = sequence.request, sequence.request.sampling
        self.running[request.key] = self.waiting.pop(request.key)
        sequence.row = self._free_rows.pop()
        sequence.num_computed, sequence.decoding = hit.length, False
        self.cache.attach(sequence, hit)
        if not sequence.retractions:
            sequence.cached_tokens = hit.length
            sequence.queue_seconds = time.monotonic() - sequence.arrived_at
        if sequence.seed is None:
            sequence.seed = int(self._seeds.integers(1 << 63))
        row_init = RowInit(
            row=sequence.row,
            max_length=sequence.max_length,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sequence.seed % (1 << 64),
            logprob_params=request.logprob_params,
            penalties=sequence.penalties(),
            has_grammar=request.grammar is not None,
        )
        step.admitted.append(row_init)

    def _add_chunk(self, scheduled: Scheduled, sequence: Sequence, budget: int) -> int:
        """Returns the budget that is left for younger requests."""
        step, start = scheduled.step, sequence.num_computed
        end = min(len(sequence.tokens), start + budget)
        if not self.cache.allocate(sequence, end + self._lookahead):
            return 0  # Older requests have taken the room for this chunk's window, and will give it back.
        self._ask_for_prompt_logprobs(step, sequence, start, end)
        self._add_entry(scheduled, sequence, end - start)
        step.prompt_tokens += sequence.tokens[start:end]
        sequence.decoding = end == len(sequence.tokens)
        if sequence.decoding:
            step.num_sampled += 1
            sequence.in_flight += 1
        else:
            step.next_prompt_tokens.append(sequence.tokens[end])
        self.cache.publish(sequence)
        return budget - (end - start)

    def _ask_for_prompt_logprobs(self, step: Step, sequence: Sequence, start: int, end: int) -> None:
        """The logits at a position give the logprob of the token after it. A retraction asks for none again."""
        first, last_wanted = sequence.next_prompt_logprob, sequence.prompt_length - 1
        stop = min(end, last_wanted)
        if first < stop:
            targets = sequence.tokens[first + 1 : stop + 1].tolist()
            step.prompt_logprobs.append(PromptLogprobs(len(step.rows), step.num_tokens + first - start, targets))
            sequence.next_prompt_logprob = stop if stop < last_wanted else sequence.max_length

    def _add_entry(self, scheduled: Scheduled, sequence: Sequence, count: int) -> None:
        step, sequences = scheduled
        sequences.append(sequence)
        step.rows.append(sequence.row)
        step.starts.append(sequence.num_computed)
        step.counts.append(count)
        sequence.num_computed += count

    def _release(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        self._free_rows.append(sequence.row)
        del self.running[sequence.request.key]
        sequence.row = 0
