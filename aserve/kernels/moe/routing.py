"""The router of a mixture of experts: each token's `topk_ids` and `topk_weights`.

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

NO_EXPERT = -1  # Fills the `topk_ids` of padding tokens.
_MAX_FUSED_TOKENS = 32  # Up to here one kernel computes both the norm and the router's logits.
_EXPERTS_PER_PROGRAM = 2


class Routing(NamedTuple):
    top_k: int
    normalize: bool  # The weights of the chosen experts sum to one, before `scale`.
    scale: float = 1.0
    shared: int = 0  # The number of shared experts.
    sigmoid: bool = False  # Otherwise the scores are a softmax.
    groups: int = 1  # DeepSeek's n_group: the number of expert groups.
    kept_groups: int = 1  # DeepSeek's topk_group: experts are chosen only from this many of the best expert groups.
    group_leaders: int = 1  # An expert group ranks by the sum of its one or two best scores.


def route(
    x: Tensor, norm_weight: Tensor, eps: float, router: Tensor, bias: Tensor | None, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the normalized `x`, and int32 `topk_ids` and float32 `topk_weights`, both [tokens, slots].

    `bias` (e_score_correction_bias) sways the choice but not the weights. Tokens with 0 in `rows` are padding.
    """
    if not x.is_cuda:
        return reference_route(x, norm_weight, eps, router, bias, rows, routing)
    normed = torch.empty_like(x)
    topk_ids = x.new_empty((x.shape[0], routing.shared + routing.top_k), dtype=torch.int32)
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    triton_route(
        normed,
        topk_ids,
        topk_weights,
        x,
        norm_weight,
        eps,
        router,
        bias,
        rows,
        top_k=routing.top_k,
        normalize=routing.normalize,
        scale=routing.scale,
        num_shared=routing.shared,
        sigmoid=routing.sigmoid,
        n_group=routing.groups,
        topk_group=routing.kept_groups,
        expert_group_leaders=routing.group_leaders,
    )
    return normed, topk_ids, topk_weights


def reference_route(
    x: Tensor, norm_weight: Tensor, eps: float, router: Tensor, bias: Tensor | None, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    normed = reference_rms_norm(x, norm_weight, eps)
    logits = F.linear(normed.float(), router.float())
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    choice_scores = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        by_expert_group = choice_scores.unflatten(1, (routing.groups, -1))
        expert_group_scores = by_expert_group.topk(routing.group_leaders).values.sum(-1)
        kept = expert_group_scores.topk(routing.kept_groups).indices
        penalty = torch.full_like(expert_group_scores, -torch.inf).scatter(1, kept, 0.0)
        choice_scores = (by_expert_group + penalty[..., None]).flatten(1)
    topk_ids = choice_scores.topk(routing.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.normalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    shared_ids = router.shape[0] + torch.arange(routing.shared, device=x.device).expand(x.shape[0], -1)
    topk_ids = torch.cat([shared_ids, topk_ids], 1).masked_fill(rows[:, None] == 0, NO_EXPERT)
    return normed, topk_ids.int(), F.pad(topk_weights * routing.scale, (routing.shared, 0), value=1.0)


@custom_op("normed", "topk_ids", "topk_weights")
def triton_route(
    normed: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    router: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    top_k: int,
    normalize: bool,
    scale: float,
    num_shared: int,
    sigmoid: bool,
    n_group: int,
    topk_group: int,
    expert_group_leaders: int,
) -> None:
    """Takes the fields of `Routing` one by one, because a custom op accepts no named tuple."""
    num_tokens = x.shape[0]
    num_experts, hidden_size = router.shape
    logits = topk_weights.new_empty((num_tokens, num_experts))
    if num_tokens <= _MAX_FUSED_TOKENS:
        block_k = next_power_of_2(hidden_size)
        _router_logits[(cdiv(num_experts, _EXPERTS_PER_PROGRAM), num_tokens)](
            logits=logits,
            normed=normed,
            x=x,
            norm_weight=norm_weight,
            router=router,
            eps=eps,
            NUM_EXPERTS=num_experts,
            HIDDEN_SIZE=hidden_size,
            BLOCK_N=_EXPERTS_PER_PROGRAM,
            BLOCK_K=block_k,
            num_warps=min(max(block_k // 512, 1), 16),
            **pdl_options(x.device),
        )
    else:
        triton_rms_norm(normed, x, norm_weight, eps, accumulate=False)
        if x.is_cuda and x.element_size() == 2:
            torch.mm(normed, router.T, torch.float32, out=logits)
        else:
            torch.mm(normed.float(), router.T.float(), out=logits)
    expert_group_size = num_experts // n_group
    _select_experts[(num_tokens,)](
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        logits=logits,
        bias=bias,
        rows=rows,
        scale=scale,
        TOP_K=top_k,
        NORMALIZE=normalize,
        NUM_SHARED=num_shared,
        BLOCK_SHARED=next_power_of_2(num_shared + 1),
        SIGMOID=sigmoid,
        N_GROUP=n_group,
        BLOCK_N_GROUP=next_power_of_2(n_group),
        EXPERT_GROUP_SIZE=expert_group_size,
        BLOCK_EXPERTS=next_power_of_2(expert_group_size),
        TOPK_GROUP=topk_group,
        EXPERT_GROUP_LEADERS=expert_group_leaders,
        PADDING_ID=NO_EXPERT,
        num_warps=1,
        **pdl_options(x.device),
    )


@triton.jit
def _router_logits(
    logits: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    router: tl.tensor,
    eps: float,
    NUM_EXPERTS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Every program normalizes its token anew and scores BLOCK_N experts. A token's first program writes `normed`."""
    pdl_launch_dependents(PDL)
    token = tl.program_id(1)
    expert = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    mask_k = offs_k < HIDDEN_SIZE
    w_tile = tl.load(router + tl.minimum(expert, NUM_EXPERTS - 1)[:, None] * HIDDEN_SIZE + offs_k, mask_k, 0.0)
    weight = tl.load(norm_weight + offs_k, mask_k, 0.0)
    pdl_wait(PDL)
    y = tl.load(x + token * HIDDEN_SIZE + offs_k, mask_k, 0.0).to(tl.float32)
    y = (y * tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps) * weight).to(w_tile.dtype)
    if tl.program_id(0) == 0:
        tl.store(normed + token * HIDDEN_SIZE + offs_k, y, mask_k)
    products = w_tile.to(tl.float32) * y.to(tl.float32)
    tl.store(logits + token * NUM_EXPERTS + expert, tl.sum(products, 1), expert < NUM_EXPERTS)


@triton.jit
def _select_experts(
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    scale: float,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    SIGMOID: tl.constexpr,
    N_GROUP: tl.constexpr,
    BLOCK_N_GROUP: tl.constexpr,
    EXPERT_GROUP_SIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOPK_GROUP: tl.constexpr,
    EXPERT_GROUP_LEADERS: tl.constexpr,
    PADDING_ID: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Grouped top-k for one token, whose scores are held as [expert groups, experts in each]."""
    pdl_launch_dependents(PDL)
    NUM_ROUTED: tl.constexpr = N_GROUP * EXPERT_GROUP_SIZE
    token = tl.program_id(0)
    expert_group = tl.arange(0, BLOCK_N_GROUP)
    member = tl.arange(0, BLOCK_EXPERTS)[None, :]
    expert = expert_group[:, None] * EXPERT_GROUP_SIZE + member
    exists = (expert_group[:, None] < N_GROUP) & (member < EXPERT_GROUP_SIZE)
    is_real_token = tl.load(rows + token) != 0
    pdl_wait(PDL)

    logit = tl.load(logits + token * N_GROUP * EXPERT_GROUP_SIZE + expert, exists, float("-inf"))
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    choice_score = score
    if bias is not None:
        choice_score += tl.load(bias + expert, exists, 0.0)
    # NaN becomes a number here, so that any token chooses TOP_K different experts that exist.
    choice_score = tl.where(exists, tl.where(choice_score > -1e30, choice_score, -1e30), float("-inf"))
    if TOPK_GROUP < N_GROUP:
        expert_group_score, leader = tl.max(choice_score, 1, return_indices=True)
        if EXPERT_GROUP_LEADERS == 2:
            expert_group_score += tl.max(tl.where(member == leader[:, None], float("-inf"), choice_score), 1)
        # An expert group's rank is the number of those that beat it. The lower index wins a tie.
        theirs, mine = expert_group_score[None, :], expert_group_score[:, None]
        loses_tie = (theirs == mine) & (expert_group[None, :] < expert_group[:, None])
        expert_group_rank = tl.sum(((theirs > mine) | loses_tie).to(tl.int32), 1)
        choice_score = tl.where(expert_group_rank[:, None] < TOPK_GROUP, choice_score, float("-inf"))

    expert_rank = tl.full(expert.shape, TOP_K, tl.int32)  # Stays TOP_K for the experts that are not chosen.
    for rank in tl.static_range(TOP_K):
        best_expert = tl.min(tl.where(choice_score == tl.max(choice_score), expert, NUM_ROUTED))
        is_best = exists & (expert == best_expert)
        expert_rank = tl.where(is_best, rank, expert_rank)
        choice_score = tl.where(is_best, float("-inf"), choice_score)
    if NORMALIZE:
        score /= tl.sum(tl.where(expert_rank < TOP_K, score, 0.0)) + 1e-20

    first_slot = token * (NUM_SHARED + TOP_K)
    id_ptrs = topk_ids + first_slot + NUM_SHARED + expert_rank
    tl.store(id_ptrs, tl.where(is_real_token, expert, PADDING_ID), expert_rank < TOP_K)
    tl.store(topk_weights + first_slot + NUM_SHARED + expert_rank, score * scale, expert_rank < TOP_K)
    slot = tl.arange(0, BLOCK_SHARED)
    tl.store(topk_ids + first_slot + slot, tl.where(is_real_token, NUM_ROUTED + slot, PADDING_ID), slot < NUM_SHARED)
    tl.store(topk_weights + first_slot + slot, 1.0, slot < NUM_SHARED)
