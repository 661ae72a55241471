"""The router of a mixture of experts: each token's experts and their weights.

A token has `shared + top_k` slots. The shared experts are numbered after the routed ones and fill the first slots.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import cdiv, custom_op, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm

NO_EXPERT = -1  # What padding chooses.
_FEW_TOKENS = 32  # Up to here one kernel both normalises and scores.
_EXPERTS_PER_PROGRAM = 2


class Routing(NamedTuple):
    top_k: int
    normalize: bool  # The weights of the chosen experts sum to one, before `scale`.
    scale: float = 1.0
    shared: int = 0
    sigmoid: bool = False  # Otherwise the scores are a softmax.
    groups: int = 1
    kept_groups: int = 1  # Experts are chosen only from this many of the best groups.
    group_leaders: int = 1  # A group ranks by the sum of its one or two best scores.


def route(
    x: Tensor, norm_weight: Tensor, eps: float, router: Tensor, bias: Tensor | None, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised `x`, and the experts and float32 weights of each token's slots.

    `bias` sways the choice but not the weights. Tokens whose entry in `rows` is 0 are padding.
    """
    if not x.is_cuda:
        return reference_route(x, norm_weight, eps, router, bias, rows, routing)
    normed = torch.empty_like(x)
    chosen = x.new_empty((x.shape[0], routing.shared + routing.top_k), dtype=torch.int32)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    triton_route(normed, chosen, weights, x, norm_weight, eps, router, bias, rows, *routing)
    return normed, chosen, weights


def reference_route(
    x: Tensor, norm_weight: Tensor, eps: float, router: Tensor, bias: Tensor | None, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    normed = reference_rms_norm(x, norm_weight, eps)
    logits = F.linear(normed.float(), router.float())
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merit = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        best = grouped.topk(routing.group_leaders).values.sum(-1).topk(routing.kept_groups).indices
        merit = (grouped + torch.full_like(grouped[..., 0], -torch.inf).scatter(1, best, 0.0)[..., None]).flatten(1)
    chosen = merit.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    shared = router.shape[0] + torch.arange(routing.shared, device=x.device).expand(x.shape[0], -1)
    chosen = torch.cat([shared, chosen], 1).masked_fill(rows[:, None] == 0, NO_EXPERT)
    return normed, chosen.int(), F.pad(weights * routing.scale, (routing.shared, 0), value=1.0)


@custom_op("normed", "chosen", "weights")
def triton_route(
    normed: Tensor,
    chosen: Tensor,
    weights: Tensor,
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    router: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    top_k: int,
    normalize: bool,
    scale: float,
    shared: int,
    sigmoid: bool,
    groups: int,
    kept_groups: int,
    group_leaders: int,
) -> None:
    tokens, (experts, width), options = x.shape[0], router.shape, pdl_options(x.device)
    logits = weights.new_empty((tokens, experts))
    if tokens <= _FEW_TOKENS:
        block = next_power_of_2(width)
        _score[(cdiv(experts, _EXPERTS_PER_PROGRAM), tokens)](
            *(logits, normed, x, norm_weight, router, eps, experts, width, block, _EXPERTS_PER_PROGRAM),
            num_warps=min(max(block // 512, 1), 16),
            **options,
        )
    else:
        triton_rms_norm(normed, x, norm_weight, eps, False)
        if x.is_cuda and x.element_size() == 2:
            torch.mm(normed, router.T, torch.float32, out=logits)
        else:
            torch.mm(normed.float(), router.T.float(), out=logits)
    size = experts // groups
    _choose[(tokens,)](
        *(chosen, weights, logits, bias, rows, scale, top_k, normalize, shared, next_power_of_2(shared + 1), sigmoid),
        *(groups, next_power_of_2(groups), size, next_power_of_2(size), kept_groups, group_leaders, NO_EXPERT),
        num_warps=1,
        **options,
    )


@triton.jit
def _score(
    logits: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    router: tl.tensor,
    eps: float,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(1)
    expert = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    tile = tl.load(router + tl.minimum(expert, EXPERTS - 1)[:, None] * WIDTH + column, inside, 0.0)
    norm_weights = tl.load(norm_weight + column, inside, 0.0)
    pdl_wait(PDL)
    value = tl.load(x + token * WIDTH + column, inside, 0.0).to(tl.float32)
    value = (value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * norm_weights).to(tile.dtype)
    if tl.program_id(0) == 0:
        tl.store(normed + token * WIDTH + column, value, inside)
    products = tile.to(tl.float32) * value.to(tl.float32)
    tl.store(logits + token * EXPERTS + expert, tl.sum(products, 1), expert < EXPERTS)


@triton.jit
def _choose(
    chosen: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    scale: float,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_BLOCK: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_LEADERS: tl.constexpr,
    NOBODY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(0)
    group, member = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    expert = group[:, None] * SIZE + member
    exists = (group[:, None] < GROUPS) & (member < SIZE)
    real = tl.load(rows + token) != 0
    pdl_wait(PDL)

    logit = tl.load(logits + token * GROUPS * SIZE + expert, exists, float("-inf"))
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    merit = score
    if bias is not None:
        merit += tl.load(bias + expert, exists, 0.0)
    # NaN becomes a number here, so that any token chooses TOP_K different experts that exist.
    merit = tl.where(exists, tl.where(merit > -1e30, merit, -1e30), float("-inf"))
    if KEPT_GROUPS < GROUPS:
        standing, leader = tl.max(merit, 1, return_indices=True)
        if GROUP_LEADERS == 2:
            standing += tl.max(tl.where(member == leader[:, None], float("-inf"), merit), 1)
        tied = (standing[None, :] == standing[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((standing[None, :] > standing[:, None]) | tied).to(tl.int32), 1)
        merit = tl.where(ahead[:, None] < KEPT_GROUPS, merit, float("-inf"))

    place = tl.full(expert.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        winner = exists & (expert == tl.min(tl.where(merit == tl.max(merit), expert, GROUPS * SIZE)))
        place = tl.where(winner, rank, place)
        merit = tl.where(winner, float("-inf"), merit)
    if NORMALIZE:
        score /= tl.sum(tl.where(place < TOP_K, score, 0.0)) + 1e-20

    first = token * (SHARED + TOP_K)
    tl.store(chosen + first + SHARED + place, tl.where(real, expert, NOBODY), place < TOP_K)
    tl.store(weights + first + SHARED + place, score * scale, place < TOP_K)
    slot = tl.arange(0, SHARED_BLOCK)
    tl.store(chosen + first + slot, tl.where(real, GROUPS * SIZE + slot, NOBODY), slot < SHARED)
    tl.store(weights + first + slot, 1.0, slot < SHARED)
