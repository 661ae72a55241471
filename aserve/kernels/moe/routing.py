"""The router of a mixture of experts: each token's `topk_ids` and `topk_weights`.

A token has `shared + top_k` slots. The shared experts are numbered after the routed ones and fill the first slots.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm

NO_EXPERT = -1  # Fills the `topk_ids` of padding tokens.
SHARED_GATE_ROWS = 8  # One is used. cuBLAS is slow unless the logits' rows stay aligned.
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
    shared_gate: bool = False  # The shared experts' weight is the sigmoid of one more logit, rather than 1.


class RouterWeights(NamedTuple):
    """All but `gate` are float32."""

    gate: Tensor  # [experts, hidden_size]. With a `shared_gate`, that row follows, and then padding.
    norm_weight: Tensor
    correction_bias: Tensor | None = None  # e_score_correction_bias, which sways the choice but not the weights.
    logit_bias: Tensor | None = None
    expert_scales: Tensor | None = None  # Multiplies each expert's weight.
    expert_norm_weight: Tensor | None = None  # Where the experts' input has another norm weight than the router's.


def route(
    x: Tensor, weights: RouterWeights, eps: float, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the experts' normalized input, and int32 `topk_ids` and float32 `topk_weights`, both [tokens, slots].

    Tokens with 0 in `rows` are padding.
    """
    if not x.is_cuda:
        return reference_route(x, weights, eps, rows, routing)
    normed = torch.empty_like(x)
    topk_ids = x.new_empty((x.shape[0], routing.shared + routing.top_k), dtype=torch.int32)
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    triton_route(normed, topk_ids, topk_weights, x, list(weights), eps, rows, **routing._asdict())
    return normed, topk_ids, topk_weights


def reference_route(
    x: Tensor, weights: RouterWeights, eps: float, rows: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    normed = reference_rms_norm(x, weights.norm_weight, eps)
    num_experts = len(weights.gate) - SHARED_GATE_ROWS * routing.shared_gate
    all_logits = F.linear(normed.float(), weights.gate.float())
    logits = all_logits[:, :num_experts]
    if weights.logit_bias is not None:
        logits = logits + weights.logit_bias
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    choice_scores = scores if weights.correction_bias is None else scores + weights.correction_bias
    if routing.kept_groups < routing.groups:
        by_expert_group = choice_scores.unflatten(1, (routing.groups, -1))
        expert_group_scores = by_expert_group.topk(routing.group_leaders).values.sum(-1)
        kept = expert_group_scores.topk(routing.kept_groups).indices
        penalty = torch.full_like(expert_group_scores, -torch.inf).scatter(1, kept, 0.0)
        choice_scores = (by_expert_group + penalty[..., None]).flatten(1)
    elif weights.correction_bias is None:
        choice_scores = logits  # They rank as the scores do, with fewer ties.
    topk_ids = choice_scores.topk(routing.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.normalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    if weights.expert_scales is not None:
        topk_weights = topk_weights * weights.expert_scales[topk_ids]
    if weights.expert_norm_weight is not None:
        normed = reference_rms_norm(x, weights.expert_norm_weight, eps)

    shared_ids = num_experts + torch.arange(routing.shared, device=x.device).expand(x.shape[0], -1)
    shared_weight = (
        all_logits[:, num_experts, None].sigmoid() if routing.shared_gate else torch.ones_like(logits[:, :1])
    )
    topk_ids = torch.cat([shared_ids, topk_ids], 1).masked_fill(rows[:, None] == 0, NO_EXPERT)
    return (
        normed,
        topk_ids.int(),
        torch.cat([shared_weight.expand(-1, routing.shared), topk_weights * routing.scale], 1),
    )


@custom_op("normed", "topk_ids", "topk_weights")
def triton_route(
    normed: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    x: Tensor,
    weight_list: list[Tensor | None],
    eps: float,
    rows: Tensor,
    top_k: int,
    normalize: bool,
    scale: float,
    shared: int,
    sigmoid: bool,
    groups: int,
    kept_groups: int,
    group_leaders: int,
    shared_gate: bool,
) -> None:
    """Takes `RouterWeights` as a list and `Routing` field by field, because a custom op accepts no named tuple."""
    weights, num_tokens = RouterWeights._make(weight_list), x.shape[0]
    num_logits, hidden_size = weights.gate.shape
    logits = topk_weights.new_empty((num_tokens, num_logits))
    if num_tokens <= _MAX_FUSED_TOKENS:
        block_k = next_power_of_2(hidden_size)
        _router_logits[(cdiv(num_logits, _EXPERTS_PER_PROGRAM), num_tokens)](
            logits=logits,
            normed=normed,
            x=x,
            norm_weight=weights.norm_weight,
            expert_norm_weight=weights.expert_norm_weight,
            router=weights.gate,
            eps=eps,
            NUM_EXPERTS=num_logits,
            HIDDEN_SIZE=hidden_size,
            BLOCK_N=_EXPERTS_PER_PROGRAM,
            BLOCK_K=block_k,
            num_warps=min(max(block_k // 512, 1), 16),
            **pdl_options(x.device),
        )
    else:
        triton_rms_norm(normed, x, weights.norm_weight, eps, accumulate=False)
        if x.is_cuda and x.element_size() == 2:
            torch.mm(normed, weights.gate.T, torch.float32, out=logits)
        else:
            torch.mm(normed.float(), weights.gate.T.float(), out=logits)
        if weights.expert_norm_weight is not None:
            triton_rms_norm(normed, x, weights.expert_norm_weight, eps, accumulate=False)
    expert_group_size = (num_logits - SHARED_GATE_ROWS * shared_gate) // groups
    _select_experts[(num_tokens,)](
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        logits=logits,
        bias=weights.correction_bias,
        logit_bias=weights.logit_bias,
        expert_scales=weights.expert_scales,
        rows=rows,
        scale=scale,
        NUM_LOGITS=num_logits,
        TOP_K=top_k,
        NORMALIZE=normalize,
        NUM_SHARED=shared,
        BLOCK_SHARED=next_power_of_2(shared + 1),
        SIGMOID=sigmoid,
        N_GROUP=groups,
        BLOCK_N_GROUP=next_power_of_2(groups),
        EXPERT_GROUP_SIZE=expert_group_size,
        BLOCK_EXPERTS=next_power_of_2(expert_group_size),
        TOPK_GROUP=kept_groups,
        EXPERT_GROUP_LEADERS=group_leaders,
        PADDING_ID=NO_EXPERT,
        num_warps=1,
        **pdl_options(x.device),
    )


@launchable
@triton.jit
def _router_logits(
    logits: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    expert_norm_weight: tl.tensor,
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
    expert_weight = weight if expert_norm_weight is None else tl.load(expert_norm_weight + offs_k, mask_k, 0.0)
    pdl_wait(PDL)
    y = tl.load(x + token * HIDDEN_SIZE + offs_k, mask_k, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps)
    if tl.program_id(0) == 0:
        tl.store(normed + token * HIDDEN_SIZE + offs_k, y * expert_weight, mask_k)
    products = w_tile.to(tl.float32) * (y * weight).to(w_tile.dtype).to(tl.float32)
    tl.store(logits + token * NUM_EXPERTS + expert, tl.sum(products, 1), expert < NUM_EXPERTS)


@launchable
@triton.jit
def _select_experts(
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    rows: tl.tensor,
    scale: float,
    NUM_LOGITS: tl.constexpr,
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
    logit = 0.0 if logit_bias is None else tl.load(logit_bias + expert, exists, 0.0)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert, exists, 0.0)
    pdl_wait(PDL)

    logit += tl.load(logits + token * NUM_LOGITS + expert, exists, float("-inf"))
    shared_weight = tl.sigmoid(tl.load(logits + token * NUM_LOGITS + NUM_ROUTED)) if NUM_LOGITS > NUM_ROUTED else 1.0
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    choice_score = score
    if bias is not None:
        choice_score += tl.load(bias + expert, exists, 0.0)
    elif TOPK_GROUP == N_GROUP:
        choice_score = logit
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
    tl.store(topk_weights + first_slot + slot, shared_weight, slot < NUM_SHARED)
