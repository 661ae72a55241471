"""The bookkeeping on either side of a step that verifies drafts. In plain torch it is some fifty launches.

`upcoming` holds, by row, a request's newest token and then its drafts; `next_positions` holds that token's position.
Neither kernel is chained: those after them read positions before they wait.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels import sampling
from aserve.kernels.launch import cdiv, next_power_of_2

REQUEST = 5  # Integers for each request: row, first sample, samples, the first one's token, and one for the caller.
_REQUEST, _RECORD = tl.constexpr(REQUEST), tl.constexpr(sampling.RECORD)
_BLOCK = 256


def place_drafts(tokens: Tensor, positions: Tensor, rows: Tensor, upcoming: Tensor, next_positions: Tensor) -> None:
    """A token of -1 - d becomes column d of its row of `upcoming`, and gets its position."""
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
    _place_drafts[grid](tokens, positions, rows, upcoming, next_positions, len(tokens), upcoming.shape[1], _BLOCK)


@triton.jit(do_not_specialize=["count"])
def _place_drafts(
    tokens: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    upcoming: tl.tensor,
    next_positions: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    depth = -1 - tl.load(tokens + token, token < count, 0)
    pending = depth >= 0
    row = tl.load(rows + token, pending, 0)
    tl.store(positions + token, tl.load(next_positions + row, pending) + depth, pending)
    tl.store(tokens + token, tl.load(upcoming + row * WIDTH + depth, pending), pending)


def accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    """Finds each request's tip: the first sampled token that is not its draft. Padding has no samples.

    `step` is the sampler's results and records, and the tokens' positions. `kept` is what it writes: `upcoming` and
    `next_positions`; by token of the step, the one sampled after it; by request, the tip's token, its position and the
    step's token that gave it; and the request's record.
    """
    (triton_accept if requests.is_cuda else reference_accept)(requests, step, kept)


def reference_accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    (results, records, positions), (upcoming, next_positions, following, tips, tip_records) = step, kept
    for index, (row, first, count, offset, _) in enumerate(requests.tolist()):
        drawn = results[first : first + min(count, upcoming.shape[1]), 0]
        accepted = int((drawn[:-1] == upcoming[row, 1 : len(drawn)]).cumprod(0).sum())
        following[offset : offset + len(drawn)] = drawn
        tips[index, 0] = upcoming[row, 0] = drawn[accepted] if count else 0
        tips[index, 1] = next_positions[row] = positions[offset + accepted] + 1
        tips[index, 2] = offset + accepted
        tip_records[index] = records[first]


def triton_accept(requests: Tensor, step: tuple[Tensor, ...], kept: tuple[Tensor, ...]) -> None:
    width = kept[0].shape[1]
    _accept[(len(requests),)](requests, *step, *kept, width, next_power_of_2(width), num_warps=1)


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
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    request = requests + index * _REQUEST
    row, first, offset = tl.load(request), tl.load(request + 1), tl.load(request + 3)
    count = tl.minimum(tl.load(request + 2), WIDTH)
    depth = tl.arange(0, BLOCK)
    drawn = tl.load(results + 2 * (first + depth), depth < count, 0)
    drafts = tl.load(upcoming + row * WIDTH + depth + 1, depth + 1 < count, -1)
    accepted = tl.min(tl.where(drawn != drafts, depth, BLOCK))
    token = tl.sum(tl.where(depth == accepted, drawn, 0))
    position = tl.load(positions + offset + accepted) + 1
    tl.store(following + offset + depth, drawn, depth < count)
    tl.store(upcoming + row * WIDTH, token)
    tl.store(next_positions + row, position)
    tl.store(tips + 3 * index, token)
    tl.store(tips + 3 * index + 1, position)
    tl.store(tips + 3 * index + 2, offset + accepted)
    field = tl.arange(0, _RECORD)
    tl.store(tip_records + index * _RECORD + field, tl.load(records + first * _RECORD + field))
