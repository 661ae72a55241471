"""Decides each step: who decodes, who gets prompt chunks, who is admitted and who is retracted.

Steps run on one stream in the order they were planned. So a page or a row may be handed on while a step that uses it
is still running, and a prompt's pages enter the prefix tree as soon as the step that fills them is planned.
"""

import time
from collections import OrderedDict

from aserve.scheduling.cache.pages import PagePool
from aserve.scheduling.cache.radix import RadixTree
from aserve.scheduling.common_prefix import group_by_prefix
from aserve.scheduling.draft_length import DraftLengthPolicy
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import MAX_CHUNKS, PENDING, PromptSlice, Step

_HEADROOM_TOKENS = 64  # Admission leaves each running request this much to grow, so that it is not undone at once.


class StepScheduler:
    def __init__(
        self,
        *,
        pages: int,
        page_size: int,
        max_requests: int,
        prefill_budget: int,
        mixed_tokens: int | None = None,
        split_prompts: bool = True,
        reuse_prefixes: bool = True,
        draft_policy: DraftLengthPolicy | None = None,
    ) -> None:
        """`mixed_tokens` bounds a step that holds decodes, and so how long prompts can hold up a stream."""
        self._mixed_tokens = mixed_tokens
        self._draft_policy = draft_policy
        self._lookahead = (
            draft_policy.steps if draft_policy else 0
        )  # Positions past a step's own that drafting writes to.
        self._reach = draft_policy.reach if draft_policy else 0
        self._drafts = 0  # How many the last step made.
        self._page_size = page_size
        self._prefill_budget = prefill_budget
        self._split_prompts = split_prompts
        self._reuse_prefixes = reuse_prefixes
        self._tree = RadixTree(page_size)
        self.pool = PagePool(pages, self._tree)
        self._free_rows = list(range(max_requests, 0, -1))
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self._grouped_decodes: list[Sequence] = []
        self._grouping: tuple[list[Sequence], list[tuple[int, int, int]]] = ([], [])

    @property
    def used_tokens(self) -> int:
        return (self.pool.size - self.pool.available) * self._page_size

    def can_hold(self, sequence: Sequence) -> bool:
        return self._pages_until(sequence, sequence.max_length) <= self.pool.size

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

    def forget_prefixes(self) -> None:
        """Empties the tree. Running requests keep their pages, but add none to it."""
        self.pool.evict_idle()
        self._tree.clear()
        for sequence in self.running.values():
            sequence.may_share = False

    def record_drafts(self, accepted: int, rejected: int) -> None:
        if self._draft_policy:
            self._draft_policy.record(accepted, rejected)

    def plan(self) -> Step | None:
        plan = Step()
        if self._draft_policy and not self._draft_policy.allows(len(self.running)):
            self._drafts = 0
        decodes, prefills = self._sort_running(plan)
        (self._add_verifying if self._drafts else self._add_decodes)(plan, decodes)
        budget = self._prefill_budget
        if plan.decodes and self._mixed_tokens:
            budget = min(budget, max(self._mixed_tokens - plan.decodes, self._mixed_tokens // 2))
        for sequence in prefills:
            budget -= self._add_chunk(plan, sequence, budget)
        if self.waiting:
            self._admit(plan, budget)
        if not plan.rows:
            return None
        if self._draft_policy:
            in_reach = any(len(sequence.tokens) < self._reach for sequence in self.running.values())
            plan.drafts = self._drafts = self._draft_policy.drafts_for(len(self.running)) if in_reach else 0
        return plan

    def _sort_running(self, plan: Step) -> tuple[list[Sequence], list[Sequence]]:
        """Those that decode, with room for their next tokens, and those still in their prompt."""
        decodes, prefills = [], []
        ahead = 1 + self._drafts + self._lookahead
        for sequence in list(self.running.values()):
            if not sequence.row or len(sequence.tokens) + sequence.in_flight >= sequence.max_length:
                continue
            if not sequence.decoding:
                prefills.append(sequence)
            elif sequence.computed + ahead <= len(sequence.pages) * self._page_size or self._grow(
                plan, sequence, ahead
            ):
                decodes.append(sequence)
        return decodes, prefills

    def _grow(self, plan: Step, sequence: Sequence, ahead: int) -> bool:
        """Retracts the youngest until pages are free. The oldest always advances, since it fits the pool alone."""
        while len(sequence.pages) < self._pages_until(sequence, sequence.computed + ahead):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
                continue
            youngest = next(reversed(self.running.values()))
            self._release(youngest)
            youngest.retractions += 1
            self.add(youngest)
            self.waiting.move_to_end(youngest.request.key, last=False)
            if youngest is sequence:
                return False
        self._announce_pages(plan, sequence)
        return True

    def _announce_pages(self, plan: Step, sequence: Sequence) -> None:
        for index in range(sequence.announced_pages, len(sequence.pages)):
            plan.page_edits += (sequence.row, index, sequence.pages[index])
        sequence.announced_pages = len(sequence.pages)

    def _add_decodes(self, plan: Step, decodes: list[Sequence]) -> None:
        if decodes != self._grouped_decodes:
            self._grouped_decodes = decodes
            self._grouping = group_by_prefix(decodes, self.pool.holders, self._page_size)
        decodes, plan.common_prefixes = self._grouping
        plan.decodes = len(decodes)
        plan.rows = [sequence.row for sequence in decodes]
        plan.starts = [sequence.computed for sequence in decodes]
        plan.counts = [1] * len(decodes)
        plan.pages = [sequence.pages for sequence in decodes]
        plan.tokens.fromlist([PENDING] * len(decodes))
        plan.sampled = decodes.copy()
        plan.sample_counts = [1] * len(decodes)
        plan.sample_offsets = list(range(len(decodes)))
        for sequence in decodes:
            sequence.computed += 1
            sequence.in_flight += 1

    def _add_verifying(self, plan: Step, decodes: list[Sequence]) -> None:
        """Each draft is a decode of its own. Their `starts` assume that the step in flight accepts everything."""
        self._grouped_decodes, self._grouping = [], ([], [])
        for sequence in decodes:
            room = min(sequence.max_length, self._reach) - len(sequence.tokens) - sequence.in_flight
            count = max(min(1 + self._drafts, room), 1)
            if count > 1:
                plan.common_prefixes.append((plan.decodes, plan.decodes + count, len(sequence.tokens) - 1))
            plan.decodes += count
            plan.rows += [sequence.row] * count
            plan.starts += range(sequence.computed, sequence.computed + count)
            plan.counts += [1] * count
            plan.pages += [sequence.pages] * count
            plan.tokens.extend(range(PENDING, PENDING - count, -1))
            plan.sampled.append(sequence)
            plan.sample_counts.append(count)
            sequence.computed += count
            sequence.in_flight += count
        plan.sample_offsets = list(range(plan.decodes))

    def _admit(self, plan: Step, budget: int) -> None:
        """First come, first served: nothing passes a request that does not fit yet, so none starves."""
        if not self._free_rows:
            return
        headroom = sum(self._headroom(sequence, len(sequence.pages)) for sequence in self.running.values())
        while self.waiting and self._free_rows and budget and len(plan.rows) - plan.decodes < MAX_CHUNKS:
            sequence = next(iter(self.waiting.values()))
            if sequence.in_flight:  # It was retracted, and its last token has yet to land.
                return
            length = len(sequence.tokens)
            cached = self._tree.match(sequence.tokens, min(length - 1, sequence.next_to_score))
            pages = self._pages_until(sequence, length + self._lookahead)
            headroom += self._headroom(sequence, pages)
            if pages - len(cached) + self.pool.count_idle(cached) + headroom > self.pool.available:
                return
            if not self._split_prompts and length - len(cached) * self._page_size > budget:
                return
            self._start(plan, sequence, cached, pages)
            budget -= self._add_chunk(plan, sequence, budget)

    def _start(self, plan: Step, sequence: Sequence, cached: list[int], pages: int) -> None:
        """All of a prompt's pages are taken at once, so a chunked prompt never waits for memory."""
        self.running[sequence.request.key] = self.waiting.pop(sequence.request.key)
        self.pool.hold(cached)
        sequence.row = self._free_rows.pop()
        sequence.pages = cached + [self.pool.allocate() for _ in range(pages - len(cached))]
        sequence.shared_pages, sequence.may_share = len(cached), self._reuse_prefixes
        sequence.computed = len(cached) * self._page_size
        if not sequence.retractions:
            sequence.cached_tokens = sequence.computed
            sequence.queue_seconds = time.monotonic() - sequence.arrived_at
        plan.admitted.append(sequence)
        sequence.announced_pages = 0
        self._announce_pages(plan, sequence)

    def _add_chunk(self, plan: Step, sequence: Sequence, budget: int) -> int:
        start, offset = sequence.computed, len(plan.tokens)
        end = sequence.computed = min(len(sequence.tokens), start + budget)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        plan.pages.append(sequence.pages)
        plan.tokens += sequence.tokens[start:end]
        sequence.decoding = end == len(sequence.tokens)
        if sequence.decoding:
            plan.sampled.append(sequence)
            plan.sample_counts.append(1)
            plan.sample_offsets.append(len(plan.tokens) - 1)
            sequence.in_flight += 1
        else:
            plan.token_after = sequence.tokens[end]
        first, stop = sequence.next_to_score, min(end, sequence.prompt_length - 1)
        if first < stop:
            targets = sequence.tokens[first + 1 : stop + 1].tolist()
            plan.scored.append(PromptSlice(sequence, offset + first - start, targets))
            sequence.next_to_score = stop if stop < sequence.prompt_length - 1 else sequence.max_length
        self._share(sequence, adopt=False)
        return end - start

    def _release(self, sequence: Sequence) -> None:
        self._share(sequence, adopt=True)
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        del self.running[sequence.request.key]
        sequence.row, sequence.pages = 0, []

    def _share(self, sequence: Sequence, adopt: bool) -> None:
        """Puts full pages into the tree. Where it has an equal page already, a request that is leaving adopts that."""
        if not sequence.may_share:
            return
        pages = sequence.pages
        # The slot of the newest output may still hold the KV of a rejected draft.
        settled = min(sequence.computed, max(len(sequence.tokens) - 1, sequence.prompt_length))
        for index in range(sequence.shared_pages, settled // self._page_size):
            page = self._tree.insert(sequence.tokens, pages, index)
            if page != pages[index]:
                if not adopt:
                    return
                self.pool.hold([page])
                self.pool.release([pages[index]])
                pages[index] = page
            sequence.shared_pages = index + 1

    def _headroom(self, sequence: Sequence, pages: int) -> int:
        return max(self._pages_until(sequence, len(sequence.tokens) + _HEADROOM_TOKENS) - pages, 0)

    def _pages_until(self, sequence: Sequence, position: int) -> int:
        """A request's last token is never computed, so it needs no slot."""
        return -(-min(position, sequence.max_length - 1) // self._page_size)
