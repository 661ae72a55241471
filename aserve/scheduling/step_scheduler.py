"""Decides each step: who decodes, who gets prompt chunks, who is admitted and who is retracted (preempted)."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aserve.scheduling.cache.manager import CacheManager, Hit
from aserve.scheduling.common_prefix import sort_by_common_prefix
from aserve.scheduling.draft_length import DraftLengthPolicy
from aserve.scheduling.images import ImageScheduler
from aserve.scheduling.lora_slots import SlotTable
from aserve.scheduling.request_queue import RequestQueue
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import MAX_CHUNKS, PromptLogprobs, RowInit, Step

_HEADROOM_TOKENS = 64  # Admission leaves each running request this much to grow, so that it is not undone at once.
_LONG_PROMPT_STEPS = 2  # A prompt with more steps than this to go may be overtaken.
# These bound a step's search for requests that may overtake. A first lookup in the cache hashes the whole prompt.
_MAX_CANDIDATES = 128
_MAX_LOOKUPS = 2


class Scheduled(NamedTuple):
    step: Step
    sequences: list[Sequence]  # One for each of the step's entries.


class StepScheduler:
    """Admits in the queue's order, and each prompt gets the whole budget until it is through.

    Only a long prompt shares the budget, and only with much shorter or more urgent ones. Prompts of like length gain
    nothing by that: all would end later, and none could reuse another's prefix.
    """

    def __init__(
        self,
        cache: CacheManager,
        *,
        max_requests: int,
        prefill_budget: int,
        mixed_tokens: int | None = None,
        split_prompts: bool = True,
        max_chunks: int = MAX_CHUNKS,
        draft_policy: DraftLengthPolicy | None = None,
        images: ImageScheduler | None = None,
        lora_slots: int = 0,
        seed: int = 0,
    ) -> None:
        """`mixed_tokens` bounds a step that holds decodes, and so how long prompts can hold up a stream."""
        self.cache = cache
        self.waiting = RequestQueue()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.lora_slots = SlotTable(lora_slots)
        self.is_draining = False  # Only requests that have begun go on.
        self._free_rows = list(range(max_requests, 0, -1))
        self._prefill_budget = prefill_budget
        self._mixed_tokens = mixed_tokens
        self._split_prompts = split_prompts
        self._max_chunks = max_chunks
        self._seeds = np.random.default_rng(seed)
        self._draft_policy = draft_policy
        self._images = images
        self._lookahead = draft_policy.max_drafts if draft_policy else 0  # Drafting writes KV past a step's own tokens.
        self._num_drafts = 0  # How many the last step made.
        self._chunk_numbers = itertools.count(1)
        self._is_prefill_owed = False  # The last step gave the prompt whose turn it was less than half of the budget.
        self._last_chunked: list[Sequence] = []
        self._last_decodes: list[Sequence] = []
        self._last_order: tuple[list[Sequence], list[tuple[int, int, int]]] = ([], [])

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def has_begun_requests(self) -> bool:
        return bool(self.running or self.waiting.first_retracted())

    def live(self) -> list[Sequence]:
        return [*self.running.values(), *filter(None, map(self.waiting.get, self.waiting))]

    def retract_all(self) -> None:
        while self.running:
            self._retract_youngest()

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def find(self, key: int) -> Sequence | None:
        return self.running.get(key) or self.waiting.get(key)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def reset_prefix_cache(self) -> None:
        """Running requests keep their pages, but publish none from now on."""
        self.cache.pool.clear_prefix_cache()
        if self._images:
            self._images.clear_cache()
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
        decodes, prefills = self._make_room_for_running()
        (self._add_verifying if self._num_drafts else self._add_decodes)(scheduled, decodes)
        step.num_decodes = step.num_sampled = len(decodes)

        budget = self._prefill_budget
        if decodes and self._mixed_tokens:
            budget = min(budget, max(self._mixed_tokens - step.num_tokens, self._mixed_tokens // 2))
        if prefills:
            budget = self._continue_prefills(scheduled, prefills, budget)
        if budget and self.waiting and self._free_rows:
            self._admit(scheduled, budget, self._in_turn())
        self._last_chunked = sequences[step.num_decodes :]
        if not sequences:
            if len(prefills) == len(self.running) > 1:  # They hold the room for each other's windows.
                self._retract_youngest()
            return None

        step.page_edits = self.cache.take_page_edits()
        step.num_drafts = self._num_drafts = self._choose_num_drafts()
        return scheduled

    def _choose_num_drafts(self) -> int:
        policy = self._draft_policy
        if policy and any(len(sequence.tokens) < policy.context_length for sequence in self.running.values()):
            return policy.drafts_for(len(self.running))
        return 0

    def _make_room_for_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns those that decode, now with room for their next tokens, and those still in their prompts."""
        decodes, prefills = [], []
        ahead = 1 + self._num_drafts + self._lookahead
        for sequence in list(self.running.values()):
            if not sequence.row or len(sequence.tokens) + sequence.in_flight >= sequence.max_length:
                continue  # It has just been retracted, or the step in flight may finish it.
            end = sequence.num_computed + ahead
            if not sequence.decoding:
                prefills.append(sequence)
            elif end <= sequence.num_allocated or self._grow(sequence, end):
                decodes.append(sequence)
        return decodes, prefills

    def _grow(self, sequence: Sequence, end: int) -> bool:
        """Retracts the youngest until there is room. The oldest always advances, since it fits the pool alone."""
        self.cache.trim(sequence)
        while not self.cache.allocate(sequence, end):
            if self._retract_youngest() is sequence:
                return False
        return True

    def _retract_youngest(self) -> Sequence:
        youngest = next(reversed(self.running.values()))
        self._release(youngest)
        youngest.retractions += 1
        youngest.uncached_tokens = None
        self.add(youngest)
        return youngest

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

    def _continue_prefills(self, scheduled: Scheduled, prefills: list[Sequence], budget: int) -> int:
        """The prompts under way take turns at the budget. Returns what they leave."""
        prefills.sort(key=lambda sequence: sequence.last_chunk)
        first, full_budget = prefills[0], budget
        may_admit = self.waiting and self._free_rows and not (self._is_prefill_owed or self.is_draining)
        if may_admit and (overtakers := self._find_overtakers(prefills, budget)):
            budget = self._admit(scheduled, budget, iter(overtakers))
        start = first.num_computed
        for sequence in prefills:
            if budget and scheduled.step.num_chunks < self._max_chunks:
                budget = self._add_chunk(scheduled, sequence, budget)
        self._is_prefill_owed = not first.decoding and 2 * (first.num_computed - start) < full_budget
        return budget

    def _find_overtakers(self, prefills: list[Sequence], budget: int) -> list[Sequence]:
        """The waiting requests that outrank the prompts under way, or have at most half as much to compute."""
        if not prefills[0].request.shares:
            return []
        priority = min(sequence.request.shares[0].priority for sequence in prefills)
        shortest = min(len(sequence.tokens) - sequence.num_computed for sequence in prefills)
        if shortest <= _LONG_PROMPT_STEPS * budget:
            return []
        overtakers, lookups = [], 0
        for sequence in itertools.islice(self.waiting.upcoming(), _MAX_CANDIDATES):
            own_priority, length = sequence.request.shares[0].priority, len(sequence.tokens)
            if own_priority > priority:
                break
            if sequence.uncached_tokens is None and 2 * length > shortest and lookups < _MAX_LOOKUPS:
                lookups += 1
                sequence.uncached_tokens = length - self._find_hit(sequence).length
            if own_priority < priority or 2 * (sequence.uncached_tokens or length) <= shortest:
                overtakers.append(sequence)
        return overtakers

    def _in_turn(self) -> Iterator[Sequence]:
        while self.waiting and (
            sequence := self.waiting.first_retracted() if self.is_draining else self.waiting.peek()
        ):
            yield sequence

    def _admit(self, scheduled: Scheduled, budget: int, candidates: Iterator[Sequence]) -> int:
        """Stops at a request that does not fit yet, so that none starves. Returns the budget that is left."""
        headroom = sum(self._headroom(sequence, sequence.num_allocated) for sequence in self.running.values())
        for sequence in candidates:
            if not (self._free_rows and budget and scheduled.step.num_chunks < self._max_chunks):
                break
            if sequence.in_flight:  # It was retracted, and its last token has yet to land.
                break
            if sequence.request.adapter is not None and not self.lora_slots.can_acquire(sequence.request.adapter):
                break
            length, hit = len(sequence.tokens), self._find_hit(sequence)
            headroom += self._headroom(sequence, length + self._lookahead)
            if self.running and not self.cache.can_admit(sequence, hit, length + self._lookahead, headroom):
                break
            if not self._split_prompts and length - hit.length > budget:
                break
            self._start(scheduled.step, sequence, hit)
            budget = self._add_chunk(scheduled, sequence, budget)
        return budget

    def _find_hit(self, sequence: Sequence) -> Hit:
        return self.cache.find_hit(sequence, min(len(sequence.tokens) - 1, sequence.next_prompt_logprob))

    def _headroom(self, sequence: Sequence, allocated: int) -> int:
        """The pages, in each cache group, that its next tokens will take."""
        soon = len(sequence.tokens) + _HEADROOM_TOKENS
        return max(self.cache.pages_until(sequence, soon) - self.cache.pages_until(sequence, allocated), 0)

    def _start(self, step: Step, sequence: Sequence, hit: Hit) -> None:
        request, sampling = sequence.request, sequence.request.sampling
        self.waiting.start(sequence)
        self.running[request.key] = sequence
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
            rope_offset=self._images.rope_offset(request.image_spans) if self._images else 0,
            second_segment=request.pooling.second_segment if request.pooling else None,
            adapter=None if request.adapter is None else (request.adapter, self.lora_slots.acquire(request.adapter)),
        )
        step.admitted.append(row_init)

    def _add_chunk(self, scheduled: Scheduled, sequence: Sequence, budget: int) -> int:
        """Returns the budget that is left for other requests."""
        step, start = scheduled.step, sequence.num_computed
        end = min(len(sequence.tokens), start + budget)
        spans = sequence.request.image_spans
        images = self._images if spans else None
        if images:  # A step's first chunk may exceed what decodes leave of the budget, or it might never fit.
            end = images.chunk_end(spans, start, end, may_grow=not step.num_chunks)
            if end == start:
                return 0
        if not self.cache.allocate(sequence, end + self._lookahead):
            return 0  # Other requests have taken the room for this chunk's window, and will give it back.
        if images:
            images.add_chunk(step, spans, start, end)
        self._ask_for_prompt_logprobs(step, sequence, start, end)
        self._add_entry(scheduled, sequence, end - start)
        step.prompt_tokens += sequence.tokens[start:end]
        sequence.decoding, sequence.last_chunk = end == len(sequence.tokens), next(self._chunk_numbers)
        if sequence.decoding:
            step.num_sampled += 1
            sequence.in_flight += 1
        else:
            step.next_prompt_tokens.append(sequence.tokens[end])
        self.cache.publish(sequence)
        return max(budget - (end - start), 0) if sequence.decoding else 0  # A chunk that stops short comes last.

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
        self.waiting.release(sequence)
        if sequence.request.adapter is not None:
            self.lora_slots.release(sequence.request.adapter)
        self._free_rows.append(sequence.row)
        del self.running[sequence.request.key]
        sequence.row = 0
