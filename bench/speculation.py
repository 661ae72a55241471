"""What speculation costs and what it yields, without HTTP.

python -m bench.speculation --round    a round against a plain step; needs a GPU, and uses dummy weights
python -m bench.speculation --real     tokens per verify step and the speed-up with SmolLM2's weights, on any device
"""

import argparse
import itertools
import random
import statistics
import time
from queue import SimpleQueue

import torch
from transformers import AutoTokenizer

from aserve.engine.loop import StepLoop
from aserve.engine.startup.resolve import resolve_plan
from aserve.engine.startup.start import make_draft_policy, start_runner
from aserve.messages import Request, SamplingParams, Submit
from aserve.models.registry import open_checkpoint
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.step_scheduler import StepScheduler
from aserve.settings.engine import EngineSettings
from bench.server import SMALL_MODEL, ask_gpu, describe_cpu
from bench.shapes import model_folder
from bench.steps import kernel_shares

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that tells whether a number is prime.",
    "Give me three tips for a job interview.",
]
CODE = """def average_price(orders):
    total = 0
    count = 0
    for order in orders:
        if order.status == "paid":
            total += order.price * order.quantity
            count += order.quantity
    if count == 0:
        return None
    return total / count"""
NOTE = (
    "The library will be closed on Monday for repairs to the roof. Books that are due on Monday may be returned the "
    "next day without a fine. The reading room and the children's corner will open again at nine in the morning."
)
EDITS = [
    f"Rename the variable `total` to `revenue` in this function, and reply with the whole function.\n\n{CODE}",
    f"Repeat this notice word for word, but change Monday to Friday.\n\n{NOTE}",
]


class Bench:
    """The engine's own loop, on this thread, for one request at a time."""

    def __init__(self, model, **options):
        self.settings = EngineSettings(model=str(model), max_running_requests=1, context_length=2048, **options)
        self.checkpoint = open_checkpoint(str(model))
        self.plan = resolve_plan(self.settings, self.checkpoint)
        self.runner, self.budget = start_runner(self.settings, self.checkpoint, self.plan, lambda: None)

    def generate(self, prompt, sampling):
        """Each step's output after the prompt's own, and the seconds since the one before it."""
        commands, outputs, times = SimpleQueue(), [], []

        def emit(result):
            for output in result.outputs:
                outputs.append(output)
                times.append(time.perf_counter())
                if output.finish:
                    commands.put(None)

        scheduler = StepScheduler(
            CacheManager(self.plan.cache_config, self.budget.pages, self.budget.capacity),
            max_requests=1,
            prefill_budget=self.plan.prefill_budget,
            draft_policy=make_draft_policy(self.settings, self.plan),
        )
        commands.put(Submit((Request(0, prompt, sampling),)))
        StepLoop(scheduler, self.runner, emit, overlap=True).run(commands, lambda busy_since: None)
        return outputs[1:], [later - earlier for earlier, later in itertools.pairwise(times)]


def measure_round(layers):
    common = {"load_format": "dummy", "random_seed": 0, "chunked_prefill_size": 1024, "disable_flashinfer": True}
    common["disable_prefill_cuda_graph"] = True
    drafting = {
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": str(model_folder("llama-3.1-8b-eagle3")),
        "disable_speculative_backoff": True,
    }
    prompt, medians = random.Random(0).choices(range(1000, 30000), k=1024), []
    for title, options in (("plain step", {}), ("round of 3 drafts", drafting)):
        bench = Bench(model_folder("llama-3.1-8b", layers), **common, **options)
        outputs, seconds = bench.generate(prompt, SamplingParams(100))
        medians.append(statistics.median(seconds))
        accepted = sum(len(output.tokens) - 1 for output in outputs)
        drafted = sum(output.drafted for output in outputs)
        print(f"{title}: {1e3 * medians[-1]:.3f} ms; {accepted} of {drafted} drafts accepted", flush=True)
        print(f"  calls x µs: {steady_shares(bench, prompt)}", flush=True)
    print(f"A round costs {medians[1] / medians[0]:.3f} plain steps on {ask_gpu('name')}.")


def steady_shares(bench, prompt):
    """Of a request's fifth step, which is launched twice more under the profiler."""
    launch, count, shares = bench.runner.launch, itertools.count(1), []

    def profiling_launch(step):
        if next(count) == 5:
            torch.cuda.synchronize()
            shares.append(kernel_shares(lambda: [launch(step) for _ in range(2)][-1].host.wait(), 2))
        return launch(step)

    bench.runner.launch = profiling_launch
    bench.generate(prompt, SamplingParams(40))
    return shares[0]


def decode(chats, **options):
    """The decode steps' outputs, and their tokens per second."""
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    bench = Bench(TARGET, max_total_tokens=4096, **options)
    sampling, outputs, seconds = SamplingParams(64, stop_token_ids=bench.checkpoint.eos_token_ids), [], 0.0
    for text in chats:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        own_outputs, step_seconds = bench.generate(prompt, sampling)
        outputs += own_outputs
        seconds += sum(step_seconds)
    return outputs, sum(len(output.tokens) for output in outputs) / seconds


def measure_real():
    for algorithm, draft, chats in [("STANDALONE", SMALL_MODEL, QUESTIONS), ("NGRAM", None, EDITS)]:
        _, plain_rate = decode(chats)
        outputs, rate = decode(
            chats, speculative_algorithm=algorithm, speculative_draft_model_path=draft, disable_speculative_backoff=True
        )
        verified = [len(output.tokens) for output in outputs if output.drafted]
        print(
            f"{algorithm}: {statistics.mean(verified):.2f} tokens in each of {len(verified)} verify steps; "
            f"{rate:.1f} tokens/s against {plain_rate:.1f} without drafts, a factor of {rate / plain_rate:.2f}",
            flush=True,
        )
    print(f"On {ask_gpu('name') or describe_cpu()}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--round", action="store_true")
    mode.add_argument("--real", action="store_true")
    parser.add_argument("--layers", type=int, help="cut the model of --round to this many layers")
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())
    elif args.round:
        parser.error("--round needs a GPU")
    measure_round(args.layers) if args.round else measure_real()


if __name__ == "__main__":
    with torch.no_grad():
        main()
