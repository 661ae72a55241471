"""Penalties, logit biases and the minimum length, from state that the device keeps for each request's row.

A row's `offsets` are its logit biases, less the presence and frequency penalties that its output has earned so far. So
a step costs the same however long the output is.

A request with drafts has several adjacent samples. Sample i follows the step's token i, so the drafts before it are
the step's tokens since the request's first sample. They count for that sample, but enter the state only if accepted.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels import sampling
from aserve.kernels.launch import cdiv, launchable, pdl_launch_dependents, pdl_options, pdl_wait

LARGEST_LOGIT = tl.constexpr(1e30)  # Still finite when divided by the lowest temperature.
_RECORD, _POSITION = tl.constexpr(sampling.RECORD), tl.constexpr(sampling.POSITION)
_BLOCK = 4096


class PenaltyState(NamedTuple):
    """By row. A bitmask holds token t in bit t % 8 of its byte t // 8."""

    offsets: Tensor  # float32 [rows, vocab_size]
    seen: Tensor  # The bitmask of the output's tokens.
    stops: Tensor  # The bitmask of the tokens that are banned before the row's `min_lengths`.
    penalties: Tensor  # float32 [rows, 3]: repetition, presence, frequency. A row with 0 for the first has no state.
    min_lengths: Tensor  # int32 [rows], counting the prompt.


def apply_penalties(logits: Tensor, state: PenaltyState, records: Tensor, tokens: Tensor) -> None:
    """Changes `logits` [samples, vocab_size] in place. `records` are the sampler's, and `tokens` the step's."""
    run = triton_apply_penalties if logits.is_cuda else reference_apply_penalties
    run(logits, state, records, tokens)


def record_tokens(state: PenaltyState, results: Tensor, records: Tensor, tokens: Tensor) -> None:
    """Enters each request's sampled tokens in `results`, up to the first that differs from the draft in its place."""
    run = triton_record_tokens if results.is_cuda else reference_record_tokens
    run(state, results, records, tokens)


def unpack_bitmask(bitmask: Tensor, size: int) -> Tensor:
    """From uint8 [..., bytes] to bool [..., size]."""
    bits = torch.arange(8, dtype=torch.uint8, device=bitmask.device)
    return (bitmask[..., None] >> bits & 1).flatten(-2)[..., :size].bool()


def reference_apply_penalties(logits: Tensor, state: PenaltyState, records: Tensor, tokens: Tensor) -> None:
    rows, vocab_size = records[:, sampling.ROW].tolist(), logits.shape[1]
    for index, row in enumerate(rows):
        repetition, presence, frequency = state.penalties[row].tolist()
        if not repetition:
            continue
        offsets, seen = state.offsets[row].clone(), unpack_bitmask(state.seen[row], vocab_size)
        for draft in tokens[rows.index(row) + 1 : index + 1].tolist():
            offsets[draft] -= frequency + presence * ~seen[draft]
            seen[draft] = True
        own = logits[index]
        penalized = torch.where(own > 0, own / repetition, own * repetition).clamp(max=LARGEST_LOGIT.value)
        torch.add(torch.where(seen, penalized, own), offsets, out=own)
        if records[index, sampling.POSITION] < state.min_lengths[row]:
            own.masked_fill_(unpack_bitmask(state.stops[row], vocab_size), -torch.inf)


def reference_record_tokens(state: PenaltyState, results: Tensor, records: Tensor, tokens: Tensor) -> None:
    rows = records[:, sampling.ROW].tolist()
    for index, row in enumerate(rows):
        repetition, presence, frequency = state.penalties[row].tolist()
        first, token = rows.index(row), int(results[index, 0])
        if repetition and results[first:index, 0].equal(tokens[first + 1 : index + 1]):
            is_new = not state.seen[row, token // 8] >> token % 8 & 1
            state.offsets[row, token] -= frequency + presence * is_new
            state.seen[row, token // 8] |= 1 << token % 8


def triton_apply_penalties(logits: Tensor, state: PenaltyState, records: Tensor, tokens: Tensor) -> None:
    num_samples, vocab_size = logits.shape
    _apply_penalties[(cdiv(vocab_size, _BLOCK), num_samples)](
        logits=logits,
        **state._asdict(),
        records=records,
        tokens=tokens,
        VOCAB_SIZE=vocab_size,
        BLOCK=_BLOCK,
        num_warps=8,
        **pdl_options(logits.device),
    )


def triton_record_tokens(state: PenaltyState, results: Tensor, records: Tensor, tokens: Tensor) -> None:
    _record_tokens[(len(records),)](
        offsets=state.offsets,
        seen=state.seen,
        penalties=state.penalties,
        results=results,
        records=records,
        tokens=tokens,
        VOCAB_SIZE=state.offsets.shape[1],
        num_warps=1,
        **pdl_options(results.device),
    )


@triton.jit
def _test_bits(bitmasks: tl.tensor, row: tl.tensor, token: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    byte = tl.load(bitmasks + row * ((VOCAB_SIZE + 7) // 8) + token // 8, token < VOCAB_SIZE, 0)
    return (byte.to(tl.int32) >> token % 8 & 1) != 0


@triton.jit
def _row_of(records: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The row of sample `index`, or -1 before the first."""
    return tl.load(records + index * _RECORD, index >= 0, -1).to(tl.int64)


@launchable
@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    offsets: tl.tensor,
    seen: tl.tensor,
    stops: tl.tensor,
    penalties: tl.tensor,
    min_lengths: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    index, token = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    row = _row_of(records, index)
    repetition = tl.load(penalties + 3 * row)
    if repetition != 0:
        presence, frequency = tl.load(penalties + 3 * row + 1), tl.load(penalties + 3 * row + 2)
        offset = tl.load(offsets + row * VOCAB_SIZE + token, token < VOCAB_SIZE)
        is_seen = _test_bits(seen, row, token, VOCAB_SIZE)
        draft_index = index
        while _row_of(records, draft_index - 1) == row:
            is_draft = token == tl.load(tokens + draft_index)
            offset -= tl.where(is_draft, frequency + tl.where(is_seen, 0.0, presence), 0.0)
            is_seen |= is_draft
            draft_index -= 1
        logit_ptrs = logits + index.to(tl.int64) * VOCAB_SIZE + token
        logit = tl.load(logit_ptrs, token < VOCAB_SIZE)
        penalized = tl.where(logit > 0, tl.minimum(logit / repetition, LARGEST_LOGIT), logit * repetition)
        logit = tl.where(is_seen, penalized, logit) + offset
        if tl.load(records + index * _RECORD + _POSITION) < tl.load(min_lengths + row):
            logit = tl.where(_test_bits(stops, row, token, VOCAB_SIZE), float("-inf"), logit)
        tl.store(logit_ptrs, logit, token < VOCAB_SIZE)


@launchable
@triton.jit
def _record_tokens(
    offsets: tl.tensor,
    seen: tl.tensor,
    penalties: tl.tensor,
    results: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The program of a request's first sample does the work of the others."""
    index = tl.program_id(0)
    pdl_wait(PDL)
    row = _row_of(records, index)
    presence, frequency = tl.load(penalties + 3 * row + 1), tl.load(penalties + 3 * row + 2)
    is_accepted = (tl.load(penalties + 3 * row) != 0) & (_row_of(records, index - 1) != row)
    while is_accepted:
        token = tl.load(results + 2 * index)
        offset_ptr, byte_ptr = offsets + row * VOCAB_SIZE + token, seen + row * ((VOCAB_SIZE + 7) // 8) + token // 8
        offset, byte, bit = tl.load(offset_ptr), tl.load(byte_ptr).to(tl.int32), 1 << token % 8
        tl.debug_barrier()  # Every thread loads, and one stores.
        tl.store(offset_ptr, offset - (frequency + tl.where((byte & bit) == 0, presence, 0.0)))
        tl.store(byte_ptr, byte | bit)
        tl.debug_barrier()
        index += 1
        is_accepted = tl.load(records + index * _RECORD, index < tl.num_programs(0), -1) == row
        is_accepted &= tl.load(tokens + index, is_accepted, -1) == token
