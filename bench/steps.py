"""Where the GPU's time goes in steady steps: each kernel's share, without HTTP.

python -m bench.steps FOLDER [--decode 1x1500,32x1150] [--prefill 1024,4000]
"""

import argparse
import collections
import json
import random
import re
import time

import torch
from torch.profiler import ProfilerActivity, profile

from aserve.engine.startup.resolve import resolve_plan
from aserve.engine.startup.start import start_runner
from aserve.messages import Request, SamplingParams
from aserve.models.registry import open_checkpoint
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step_scheduler import StepScheduler
from aserve.settings.engine import EngineSettings

_OUTPUT_TOKENS = 200


class Stepper:
    def __init__(self, folder, **settings):
        settings = EngineSettings(model=folder, load_format="dummy", **settings)
        checkpoint = open_checkpoint(folder)
        plan = resolve_plan(settings, checkpoint)
        self.runner, budget = start_runner(settings, checkpoint, plan, lambda: None)
        self.scheduler = StepScheduler(
            CacheManager(plan.cache_config, budget.pages, budget.capacity),
            max_requests=plan.limits.max_requests,
            prefill_budget=plan.prefill_budget,
        )

    def replace_requests(self, count, length):
        for sequence in list(self.scheduler.running.values()):
            self.scheduler.finish(sequence)
        for key in range(count):
            self.scheduler.add(
                Sequence(Request(key, random.choices(range(1000, 30000), k=length), SamplingParams(_OUTPUT_TOKENS)))
            )

    def admit_all(self):
        for _ in range(_OUTPUT_TOKENS // 2):
            if not self.scheduler.waiting and all(sequence.decoding for sequence in self.scheduler.running.values()):
                return
            self.run(1)
        raise SystemExit("These requests do not all fit in the KV pool; ask for fewer or shorter ones.")

    def run(self, steps):
        """Seconds a step took, and of those the seconds spent scheduling and launching it."""
        previous, host, began = None, 0.0, time.perf_counter()
        for step in range(steps + 1):
            start = time.perf_counter()
            scheduled = self.scheduler.schedule() if step < steps else None
            launched = scheduled and (self.runner.launch(scheduled.step), scheduled.sequences)
            host += time.perf_counter() - start
            if previous:
                in_flight, sequences = previous
                in_flight.host.wait()
                tokens = in_flight.host.tokens[: in_flight.step.num_sampled].tolist()
                for sequence, token in zip(sequences, tokens, strict=False):
                    sequence.append(token)
                    sequence.in_flight -= 1
            previous = launched
        return (time.perf_counter() - began) / steps, host / steps


def kernel_shares(work, steps):
    """With PDL kernels overlap, so each is charged the time from the end of the one before to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    spent, calls = collections.Counter(), collections.Counter()
    names = [re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.name)[:26] for event in kernels]
    for index in range(1, len(kernels)):
        name = names[index]
        # One kernel serves every projection; its predecessors tell them apart.
        if name.startswith(("_gemv", "_gemm", "_weight_only_gem", "nvjet")):
            name += f"<{names[index - 1][:10]}<{names[index - 2][:6]}"
        spent[name] += kernels[index].time_range.end - kernels[index - 1].time_range.end
        calls[name] += 1
    return ", ".join(f"{name} {calls[name] / steps:.0f}x{us / calls[name]:.1f}" for name, us in spent.most_common(16))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--decode", default="1x1500,32x1150,192x850", help="requests x prompt tokens")
    parser.add_argument("--prefill", default="1024,4000")
    parser.add_argument("--settings", type=json.loads, default={}, help="the engine's, as a JSON object")
    args = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    stepper = Stepper(args.folder, **args.settings)

    def report(title, prepare, steps):
        for _ in range(2):
            prepare()
            step, host = stepper.run(steps)
        prepare()
        shares = kernel_shares(lambda: stepper.run(min(steps, 3)), min(steps, 3))
        print(f"{title}: {1e3 * step:.3f} ms a step, host {1e3 * host:.3f} ms; calls x µs: {shares}", flush=True)

    for case in filter(None, args.decode.split(",")):
        stepper.replace_requests(*map(int, case.split("x")))
        stepper.admit_all()
        stepper.run(2)
        report(f"decode {case}", lambda: None, 20)
    for length in filter(None, args.prefill.split(",")):
        report(f"prefill {length}", lambda length=length: stepper.replace_requests(1, int(length)), 1)


if __name__ == "__main__":
    with torch.no_grad():
        main()
