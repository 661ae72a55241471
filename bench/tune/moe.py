"""Checks the MoE and MLA kernels at DeepSeek-V2-Lite's shapes, and times candidate tilings under CUDA graphs.

    python -m bench.tune.moe

The winners belong in aserve/kernels/moe/experts.py. A time marked with ! came with a wrong result.
"""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor

from aserve.kernels.attention import mla
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.moe import experts
from aserve.kernels.moe.permute import sort_by_expert
from aserve.kernels.moe.routing import RouterWeights, Routing, reference_route, route

HIDDEN, INTERMEDIATE, EXPERTS, ROUTING = 2048, 1408, 64, Routing(6, False, shared=2)
HEADS, NOPE_DIM, ROPE_DIM, RANK = 16, 128, 64, 512
TOKENS = (1, 8, 32, 256, 1056, 4000)
COPIES = 4  # Runs cycle through copies of the weights, so that none is still in L2 when its turn comes again.

# Candidates by number of tokens, as (block_m, block_n, block_k, num_warps, num_stages). ONE leaves out block_m.
ONE = [(2, 2048, 4), (2, 1024, 4), (2, 512, 2), (4, 1024, 4), (4, 2048, 4), (4, 2048, 8), (8, 1024, 4), (8, 512, 2)]
FEW = [(16, 64, 128, 4, 4), (16, 32, 256, 2, 3), (16, 64, 256, 4, 3), (16, 128, 128, 4, 3), (32, 128, 128, 4, 3)]
SOME = [(64, 128, 64, 4, 4), (64, 64, 64, 4, 4), (64, 64, 128, 4, 3), (64, 128, 128, 4, 4), (64, 256, 64, 8, 5)]
MANY = [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 64, 8, 5)]
CANDIDATES = {
    **{Tiling(1, *tiling): (1,) for tiling in ONE},
    **{Tiling(*tiling): (8, 32, 256) for tiling in FEW},
    **{Tiling(*tiling): TOKENS[1:] for tiling in SOME},
    **{Tiling(*tiling): (256, 1056, 4000) for tiling in MANY},
}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(shape[-1] ** -0.5)


@functools.cache
def layer_weights(copy: int) -> tuple[Tensor, Tensor]:
    total = EXPERTS + ROUTING.shared
    return normal(total, 2 * INTERMEDIATE, HIDDEN), normal(total, HIDDEN, INTERMEDIATE)


def error(got: Tensor, wanted: Tensor) -> float:
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


def microseconds(run: Callable[[int], object]) -> float:
    """The best of a few replays. `run` takes the number of the weights' copy."""
    graph, times = torch.cuda.CUDAGraph(), []
    run(0)
    graph.capture_begin()
    try:
        for index in range(2 * COPIES):
            run(index % COPIES)
    finally:
        graph.capture_end()
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times) * 1000 / (2 * COPIES)


class Step:
    """One layer's inputs for some number of tokens, routed by the reference."""

    def __init__(self, tokens: int) -> None:
        rows = torch.ones(tokens, dtype=torch.int32, device="cuda")
        norm_weight = torch.ones(HIDDEN, device="cuda")
        self.router_inputs = (
            normal(tokens, HIDDEN),
            RouterWeights(normal(EXPERTS, HIDDEN), norm_weight),
            1e-6,
            rows,
            ROUTING,
        )
        self.x, self.topk_ids, self.topk_weights = reference_route(*self.router_inputs)
        self.expert_pairs, self.expert_counts = sort_by_expert(self.topk_ids, EXPERTS + ROUTING.shared)
        self.intermediate = normal(self.topk_ids.numel(), INTERMEDIATE)
        self.expert_out = normal(self.topk_ids.numel(), HIDDEN)

    @functools.cached_property
    def wanted(self) -> Tensor:
        out, inputs = torch.empty_like(self.x), (self.x, self.topk_ids, self.topk_weights, *layer_weights(0))
        experts.reference_fused_experts(out, *inputs, ROUTING.shared, "silu", accumulate=False, scale=1.0)
        return out

    def gate_up(self, tiling: Tiling, copy: int) -> None:
        weight = layer_weights(copy)[0]
        if tiling.block_m == 1:
            experts.gate_up_gemv(
                self.intermediate, self.x, self.topk_ids, self.topk_weights, weight, ROUTING.shared, "silu", tiling
            )
        else:
            experts.grouped_gemm(
                self.intermediate, self.x, weight, self.expert_pairs, self.expert_counts, tiling, "silu"
            )

    def down(self, tiling: Tiling, copy: int) -> None:
        weight = layer_weights(copy)[1]
        if tiling.block_m == 1:
            experts.down_gemv(
                self.expert_out[:1],
                self.intermediate,
                self.topk_ids,
                weight,
                accumulate=False,
                scale=1.0,
                tiling=tiling,
            )
        else:
            experts.grouped_gemm(
                self.expert_out, self.intermediate, weight, self.expert_pairs, self.expert_counts, tiling
            )

    def time_tiling(self, tiling: Tiling) -> str:
        self.gate_up(tiling, 0)
        self.down(tiling, 0)
        got = self.expert_out[:1]
        if tiling.block_m > 1:
            got = (self.expert_out.view(len(self.x), -1, HIDDEN) * self.topk_weights[..., None]).sum(1)
        mark = "" if error(got, self.wanted) < 0.02 else "!"
        times = [microseconds(functools.partial(product, tiling)) for product in (self.gate_up, self.down)]
        return f"{times[0]:.1f}+{times[1]:.1f}{mark}"

    def layer(self, copy: int) -> Tensor:
        out, routed = torch.empty_like(self.x), route(*self.router_inputs)
        experts.triton_fused_experts(out, *routed, *layer_weights(copy), ROUTING.shared, "silu", False, 1.0)
        return out

    def time_layer(self) -> str:
        agreed = (route(*self.router_inputs)[1] == self.topk_ids).all(1)
        wrong = error(self.layer(0)[agreed], self.wanted[agreed])
        whole, router = microseconds(self.layer), microseconds(lambda _: route(*self.router_inputs))
        size = 3 * HIDDEN * INTERMEDIATE
        read, operations = 2 * size * len(self.topk_ids.unique()), 2 * size * self.topk_ids.numel()
        return (
            f"{whole:.1f} us, router {router:.1f}; {read / whole / 1e6:.2f} TB/s, {operations / whole / 1e6:.0f} "
            f"TFLOP/s; same experts {agreed.float().mean():.1%}, error {wrong:.4f}"
        )


def time_mla(tokens: int) -> str:
    positions = torch.arange(tokens, dtype=torch.int32, device="cuda")
    page_table = torch.arange(256, dtype=torch.int32, device="cuda")[None]
    raw = normal(tokens, HEADS, NOPE_DIM + ROPE_DIM)
    latents = normal(tokens, RANK + ROPE_DIM)
    attn_out = normal(tokens, HEADS, RANK)
    up, cache = normal(HEADS, NOPE_DIM, RANK), normal(256, 1, 1, 16, RANK + ROPE_DIM)
    step = (page_table, positions * 0, positions, normal(tokens, ROPE_DIM).float(), normal(RANK).float(), 1e-6, True)
    wanted_queries, wanted_cache = normal(tokens, HEADS, RANK + ROPE_DIM), cache.clone()
    mla.reference_mla_rope_and_cache(wanted_queries, raw, latents, up, wanted_cache, *step)
    errors = (
        error(mla.mla_rope_and_cache(raw, latents, up, cache, *step), wanted_queries),
        error(cache[0, 0, 0, 0], wanted_cache[0, 0, 0, 0]),
        error(mla.expand_values(attn_out, up), mla.reference_expand_values(attn_out, up)),
    )
    store = microseconds(lambda _: mla.mla_rope_and_cache(raw, latents, up, cache, *step))
    values = microseconds(lambda _: mla.expand_values(attn_out, up))
    return f"store {store:.1f} us, values {values:.1f} (weights in L2); errors " + " ".join(f"{e:.4f}" for e in errors)


def attempt(measure: Callable[..., str], *arguments: object) -> str:
    try:
        return measure(*arguments)
    except Exception as failure:
        return f"{type(failure).__name__}: {' '.join(str(failure).split())[-150:]}"


def precompile(job: Tiling | int) -> None:
    """Fills Triton's cache on disk. A failure shows again when the job is measured."""
    with contextlib.suppress(Exception), torch.cuda.stream(torch.cuda.Stream()):
        if isinstance(job, Tiling):
            step = Step(CANDIDATES[job][0])
            step.gate_up(job, 0)
            step.down(job, 0)
        else:
            Step(job).layer(0)
            time_mla(job)


def main() -> None:
    workers = min(len(os.sched_getaffinity(0)), 12)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:  # Before this process uses CUDA.
        for job in (1, 8, 256, *CANDIDATES):
            pool.submit(precompile, job)
    with torch.cuda.stream(torch.cuda.Stream()):
        for copy in range(COPIES):
            layer_weights(copy)
        steps = {tokens: Step(tokens) for tokens in TOKENS}
        print(torch.cuda.get_device_name())
        for tokens, step in steps.items():
            print(f"experts, {tokens:4} tokens: {attempt(step.time_layer)}", flush=True)
        for tokens in (1, 32, 64, 256, 1056):
            print(f"latents, {tokens:4} tokens: {attempt(time_mla, tokens)}", flush=True)
        print("gate_up+down in us".ljust(24) + "".join(f"{tokens:>14}" for tokens in TOKENS))
        for tiling, sizes in CANDIDATES.items():
            cells = [attempt(steps[tokens].time_tiling, tiling) if tokens in sizes else "" for tokens in TOKENS]
            print(f"{tiling[:5]!s:24}" + "".join(f"{cell:>14}" for cell in cells).rstrip(), flush=True)


if __name__ == "__main__":
    main()
