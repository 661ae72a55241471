"""Serves a tiny random model of every causal-LM type in the installed transformers, and compares it with transformers.

    python -m bench.model_types
    python -m bench.model_types --types olmo2 gpt2 --model-impl transformers

A type is native, runs through the fallback, or is refused. It is WRONG if it starts and then a logprob is off by over
0.001 in float32, over prompt chunks beside decodes, prefix hits and sequences longer than any window.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from aserve.errors import StartError, first_line
from tests.harness import Harness
from tests.models.any_type import save_any_type
from tests.models.checks import assert_serves_mixed_traffic
from tests.tiny import oracle_logprobs


def try_type(folder: Path, model_type: str, model_impl: str) -> tuple[str, str]:
    """The verdict, and its reason."""
    try:
        model = save_any_type(folder, model_type)
        oracle_logprobs(model, range(3, 40))
    except Exception as error:
        return "no tiny model", first_line(error)
    try:
        with Harness(folder, model_impl=model_impl, chunked_prefill_size=40) as engine:
            plan = engine.info.plan
            if "pooling" in plan:
                return "refused", "It is served as an encoder, which cannot generate."
            assert_serves_mixed_traffic(engine, model)
    except StartError as refusal:
        return "refused", str(refusal).replace(str(folder), model_type)
    except Exception as error:
        return "WRONG", first_line(error)
    is_eager = torch.cuda.is_available() and not plan["decode_graph_size"]
    return "native" if plan["model_impl"] == "native" else "fallback", "Without CUDA graphs." * is_eager


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    types = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser.add_argument("--types", nargs="+", choices=types, default=types, metavar="TYPE")
    parser.add_argument("--model-impl", choices=["auto", "native", "transformers"], default="auto")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts: Counter[str] = Counter()
    for model_type in options.types:
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = try_type(Path(folder), model_type, options.model_impl)
        verdicts[verdict] += 1
        print(f"{model_type:28} {verdict:14} {reason}".rstrip(), flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"\nOf {len(options.types)} types in transformers {transformers.__version__}: {counts}.")
    return 1 if verdicts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
