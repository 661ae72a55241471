"""The bookkeeping on either side of a step that verifies drafts. In plain torch it is some fifty launches.

`upcoming` [rows, 1 + drafts] holds each request's newest token and then its drafts, and `next_positions` [rows] that
token's position. Neither kernel uses PDL: the kernels after them read positions before their `pdl_wait`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels import sampling
from aserve.kernels.launch import cdiv, next_power_of_2

# A request's record: its row, the index of its first sample, its number of samples, the index in the step of the token
# that gives the first sample, and one integer for the caller.
REQUEST = 5
_REQUEST, _RECORD = tl.constexpr(REQUEST), tl.constexpr(sampling.RECORD)
_BLOCK = 256


def place_drafts(tokens: Tensor, positions: Tensor, rows: Tensor, upcoming: Tensor, next_positions: Tensor) -> None:
    """Fills in what the host could not know: a placeholder token -1 - d becomes `upcoming[row, d]`, at its position."""
    place = triton_place_drafts if tokens.is_cuda else reference_place_drafts
    place(tokens, positions, rows, upcoming, next_positions)


def reference_place_drafts(
    tokens: Tensor, positions: Tensor, rows: Tensor, upcoming: Tensor, next_positions: Tensor
) -> None:
    pending, depth = tokens < 0, (-1 - tokens).clamp_(min=0)
    torch.where(pending, next_positions[rows] + depth, positions, out=positions)
    torch.where(pending, upcoming[rows, depth], tokens, out=tokens)


def triton_place_drafts(
    tokens: Tensor, positions: Tensor, rows: Tensor, upcoming: Tensor, next_positions: Tensor
) -> None:
    grid = (cdiv(len(tokens), _BLOCK),)
    _place_drafts[grid](
        tokens=tokens,
        positions=positions,
        rows=rows,
        upcoming=upcoming,
        next_positions=next_positions,
        num_tokens=len(tokens),
        MAX_SAMPLES=upcoming.shape[1],
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _place_drafts(
    tokens: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    upcoming: tl.tensor,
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
    tl.store(tokens + token, tl.load(upcoming + row * MAX_SAMPLES + depth, pending), pending)


def accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    """Accepts each request's drafts up to its tip: the first sampled token that differs from its draft, or the last.

    `requests` is [requests, REQUEST]; padding has no samples. `step` is read:

        results [samples, 2], records [samples, RECORD]    the sampler's output and input
        positions [tokens]

    `kept` is written:

        upcoming, next_positions          the tip becomes the request's newest token
        following [tokens]                the token sampled after each token of the step
        tips [requests, 3]                the tip's token, its position, and the index of the step's token that gave it
        tip_records [requests, RECORD]    the request's sampling record
    """
    run = triton_accept if requests.is_cuda else reference_accept
    run(requests, step, kept)


def reference_accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    results, records, positions = step
    upcoming, next_positions, following, tips, tip_records = kept
    for index, (row, first, count, offset, _) in enumerate(requests.tolist()):
        sampled = results[first : first + min(count, upcoming.shape[1]), 0]
        accepted = int((sampled[:-1] == upcoming[row, 1 : len(sampled)]).cumprod(0).sum())
        following[offset : offset + len(sampled)] = sampled
        tips[index, 0] = upcoming[row, 0] = sampled[accepted] if count else 0
        tips[index, 1] = next_positions[row] = positions[offset + accepted] + 1
        tips[index, 2] = offset + accepted
        tip_records[index] = records[first]


def triton_accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    results, records, positions = step
    upcoming, next_positions, following, tips, tip_records = kept
    _accept[(len(requests),)](
        requests=requests,
        results=results,
        records=records,
        positions=positions,
        upcoming=upcoming,
        next_positions=next_positions,
        following=following,
        tips=tips,
        tip_records=tip_records,
        MAX_SAMPLES=upcoming.shape[1],
        BLOCK=next_power_of_2(upcoming.shape[1]),
        num_warps=1,
    )


@triton.jit
def _accept(
    requests: tl.tensor,
    results: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    upcoming: tl.tensor,
    next_positions: tl.tensor,
    following: tl.tensor,
    tips: tl.tensor,
    tip_records: tl.tensor,
    MAX_SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    request = requests + index * _REQUEST
    row, first, offset = tl.load(request), tl.load(request + 1), tl.load(request + 3)
    count = tl.minimum(tl.load(request + 2), MAX_SAMPLES)
    depth = tl.arange(0, BLOCK)
    sampled = tl.load(results + 2 * (first + depth), depth < count, 0)
    drafts = tl.load(upcoming + row * MAX_SAMPLES + depth + 1, depth + 1 < count, -1)
    # The last sample has no draft. It meets the -1 above, so it always counts as a mismatch.
    accepted = tl.min(tl.where(sampled != drafts, depth, BLOCK))
    token = tl.sum(tl.where(depth == accepted, sampled, 0))
    position = tl.load(positions + offset + accepted) + 1
    tl.store(following + offset + depth, sampled, depth < count)
    tl.store(upcoming + row * MAX_SAMPLES, token)
    tl.store(next_positions + row, position)
    tl.store(tips + 3 * index, token)
    tl.store(tips + 3 * index + 1, position)
    tl.store(tips + 3 * index + 2, offset + accepted)
    field = tl.arange(0, _RECORD)
    tl.store(tip_records + index * _RECORD + field, tl.load(records + first * _RECORD + field))
