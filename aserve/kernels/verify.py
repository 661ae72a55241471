"""The bookkeeping on either side of a step that verifies drafts. In plain torch it is some fifty launches.

`next_tokens` [rows, 1 + drafts] holds each request's newest token and then its drafts, and `next_positions` [rows]
that token's position. Neither kernel uses PDL: the kernels after them read positions before their `pdl_wait`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels import sampling
from aserve.kernels.launch import cdiv, launchable, next_power_of_2

# A request's record: its row, the index of its first sample, its number of samples, the index in the step of the token
# that gives the first sample, and one integer for the caller.
REQUEST = 5
_REQUEST, _RECORD = tl.constexpr(REQUEST), tl.constexpr(sampling.RECORD)
_BLOCK = 256


def place_drafts(tokens: Tensor, positions: Tensor, rows: Tensor, next_tokens: Tensor, next_positions: Tensor) -> None:
    """Fills in what only the device knows: a placeholder -1 - d becomes `next_tokens[row, d]`, at its position."""
    place = triton_place_drafts if tokens.is_cuda else reference_place_drafts
    place(tokens, positions, rows, next_tokens, next_positions)


def reference_place_drafts(
    tokens: Tensor, positions: Tensor, rows: Tensor, next_tokens: Tensor, next_positions: Tensor
) -> None:
    pending, depth = tokens < 0, (-1 - tokens).clamp_(min=0)
    torch.where(pending, next_positions[rows] + depth, positions, out=positions)
    torch.where(pending, next_tokens[rows, depth], tokens, out=tokens)


def triton_place_drafts(
    tokens: Tensor, positions: Tensor, rows: Tensor, next_tokens: Tensor, next_positions: Tensor
) -> None:
    grid = (cdiv(len(tokens), _BLOCK),)
    _place_drafts[grid](
        tokens=tokens,
        positions=positions,
        rows=rows,
        next_tokens=next_tokens,
        next_positions=next_positions,
        num_tokens=len(tokens),
        MAX_SAMPLES=next_tokens.shape[1],
        BLOCK=_BLOCK,
    )


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _place_drafts(
    tokens: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    next_tokens: tl.tensor,
    next_positions: tl.tensor,
    num_tokens: int,
    MAX_SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    depth = -1 - tl.load(tokens + token, token < num_tokens, 0)
    pending = depth >= 0
    row = tl.load(rows + token, pending, 0)
    tl.store(positions + token, tl.load(next_positions + row, pending) + depth, pending)
    tl.store(tokens + token, tl.load(next_tokens + row * MAX_SAMPLES + depth, pending), pending)


class Sampled(NamedTuple):
    """What `accept` reads of a step."""

    results: Tensor  # [samples, 2], the sampler's output.
    records: Tensor  # [samples, RECORD], its input.
    positions: Tensor  # [tokens]


class Accepted(NamedTuple):
    """What `accept` writes."""

    next_tokens: Tensor  # Column 0 receives each request's newest token,
    next_positions: Tensor  # and this its position.
    shifted_tokens: Tensor  # [tokens]: the token that was sampled after each token of the step.
    last_accepted: Tensor  # [requests, 3]: the newest token, its position, and the index of the token that gave it.
    draft_records: Tensor  # [requests, RECORD]: the request's sampling record.


def accept(requests: Tensor, sampled: Sampled, out: Accepted) -> None:
    """Accepts each request's samples up to the first that differs from its draft, which becomes its newest token.

    `requests` is [requests, REQUEST]; padding has no samples.
    """
    run = triton_accept if requests.is_cuda else reference_accept
    run(requests, sampled, out)


def reference_accept(requests: Tensor, step: Sampled, out: Accepted) -> None:
    results, records, positions = step
    next_tokens, next_positions, shifted_tokens, last_accepted, draft_records = out
    for index, (row, first, count, offset, _) in enumerate(requests.tolist()):
        sampled = results[first : first + min(count, next_tokens.shape[1]), 0]
        accepted = int((sampled[:-1] == next_tokens[row, 1 : len(sampled)]).cumprod(0).sum())
        shifted_tokens[offset : offset + len(sampled)] = sampled
        last_accepted[index, 0] = next_tokens[row, 0] = sampled[accepted] if count else 0
        last_accepted[index, 1] = next_positions[row] = positions[offset + accepted] + 1
        last_accepted[index, 2] = offset + accepted
        draft_records[index] = records[first]


def triton_accept(requests: Tensor, step: Sampled, out: Accepted) -> None:
    results, records, positions = step
    next_tokens, next_positions, shifted_tokens, last_accepted, draft_records = out
    _accept[(len(requests),)](
        requests=requests,
        results=results,
        records=records,
        positions=positions,
        next_tokens=next_tokens,
        next_positions=next_positions,
        shifted_tokens=shifted_tokens,
        last_accepted=last_accepted,
        draft_records=draft_records,
        MAX_SAMPLES=next_tokens.shape[1],
        BLOCK=next_power_of_2(next_tokens.shape[1]),
        num_warps=1,
    )


@launchable
@triton.jit
def _accept(
    requests: tl.tensor,
    results: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    next_tokens: tl.tensor,
    next_positions: tl.tensor,
    shifted_tokens: tl.tensor,
    last_accepted: tl.tensor,
    draft_records: tl.tensor,
    MAX_SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    request = requests + index * _REQUEST
    row, first, offset = tl.load(request), tl.load(request + 1), tl.load(request + 3)
    count = tl.minimum(tl.load(request + 2), MAX_SAMPLES)
    depth = tl.arange(0, BLOCK)
    sampled = tl.load(results + 2 * (first + depth), depth < count, 0)
    drafts = tl.load(next_tokens + row * MAX_SAMPLES + depth + 1, depth + 1 < count, -1)
    # The last sample has no draft. It meets the -1 above, so it always counts as a mismatch.
    accepted = tl.min(tl.where(sampled != drafts, depth, BLOCK))
    token = tl.sum(tl.where(depth == accepted, sampled, 0))
    position = tl.load(positions + offset + accepted) + 1
    tl.store(shifted_tokens + offset + depth, sampled, depth < count)
    tl.store(next_tokens + row * MAX_SAMPLES, token)
    tl.store(next_positions + row, position)
    tl.store(last_accepted + 3 * index, token)
    tl.store(last_accepted + 3 * index + 1, position)
    tl.store(last_accepted + 3 * index + 2, offset + accepted)
    field = tl.arange(0, _RECORD)
    tl.store(draft_records + index * _RECORD + field, tl.load(records + first * _RECORD + field))
