"""Check that lm-evaluation-harness gets the same log-likelihoods from aserve as from its own transformers back end.

It needs `pip install "lm-eval[api,hf]"`, which aserve does not depend on; --python may name another environment.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.server import SMALL_MODEL, launch, parse_arguments

_PASSAGE = "The lighthouse keeper rowed to the village on Mondays, and bought lamp oil, bread and a newspaper. " * 12
# The first choice is right. They cover one and many tokens, characters that span tokens, and shared long prefixes.
_QUESTIONS = [
    ("The capital of France is", ["Paris", "Lyon", "a city on the Danube"]),
    ("Water freezes at a temperature of", ["0 °C", "100 °C", "-273.15 °C"]),
    ("One, two, three,", ["four, five, six", "seven", "and that is all there was to say about it."]),
    ("def add(a, b):\n    return", ["a + b", "a - b\n\n\nprint(add)", "None"]),
    ("In Japanese, Tokyo is written", ["東京", "京都", "🗼"]),
    ("The opposite of hot is", ["cold", "warm", "naïve"]),
    (f"{_PASSAGE}\nOn which day did the keeper row? On", ["Mondays", "Fridays", "no day at all"]),
    (f"{_PASSAGE}\nThe keeper bought lamp", ["oil, bread and a newspaper", "shades", "posts"]),
]


def write_task(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in _QUESTIONS))
    task = {
        "task": "parity",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "parity.yaml").write_text(json.dumps(task))


def evaluate(python: str, folder: Path, back_end: str, settings: str) -> list[tuple[float, str]]:
    """Each continuation's log-likelihood, and whether it is the greedy one."""
    command = [python, "-m", "lm_eval", "--model", back_end, "--model_args", settings, "--device", "cpu"]
    command += ["--tasks", str(folder / "parity.yaml"), "--batch_size", "4"]
    command += ["--log_samples", "--output_path", str(folder / back_end)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    if result.returncode:
        raise SystemExit(f"lm_eval failed with {back_end}:\n{result.stderr[-3000:]}")
    (log,) = (folder / back_end).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [(float(score), greedy) for sample in samples for score, greedy in sample["filtered_resps"]]


async def compare(args: argparse.Namespace, folder: Path) -> bool:
    write_task(folder)
    async with launch(["--model", args.model, "--dtype", "float32", *args.server_flags], args.server_log) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        ours = evaluate(args.python, folder, "local-completions", f"model={args.model},base_url={url},max_retries=1")
    theirs = evaluate(args.python, folder, "hf", f"pretrained={args.model},dtype=float32")
    pairs = list(zip(ours, theirs, strict=True))
    largest = max(abs(a[0] - b[0]) for a, b in pairs)
    disagreements = sum(a[1] != b[1] for a, b in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {largest:.2g}; {disagreements} greedy flags differ.")
    return largest <= args.tolerance and not disagreements


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has lm-eval")
    parser.add_argument("--tolerance", type=float, default=0.001)
    args = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if asyncio.run(compare(args, Path(folder))) else 1


if __name__ == "__main__":
    sys.exit(main())
