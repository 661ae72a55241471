"""What each weight format costs in perplexity on a text, and where a large cost comes from.

    python -m bench.perplexity HuggingFaceTB/SmolLM2-360M-Instruct /usr/share/common-licenses/MPL-2.0

An 8-bit format that costs over 5% is also run in transformers, with the same rounding and with only the weights
rounded. A weight-only format is always compared with its dequantized copy in transformers.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from aserve.checkpoint.folder import find_folder
from aserve.messages import LogprobParams
from tests.harness import Harness
from tests.models.packed import PACKED, pack_checkpoint, with_values
from tests.models.quantized import LAYOUTS, quantize_checkpoint, simulate
from tests.tiny import oracle_logprobs

FORMATS = {"channel int8": "w8a8_int8", "channel fp8": "fp8", "block fp8": None, "tensor fp8": None}  # With its flag.
WEIGHT_ONLY = ("w4a16", "awq", "modelopt nvfp4")
NOTABLE = 1.05


def served(folder: Path, windows: list[list[int]], **settings: object) -> float:
    with Harness(folder, chunked_prefill_size=len(windows[0]), **settings) as engine:
        replies = engine.generate(windows, 1, logprob_params=LogprobParams(prompt_start=0))
    logprobs = [score.logprob for reply in replies for score in reply.prefill.logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))


def plain(model: torch.nn.Module, windows: list[list[int]]) -> float:
    logprobs = [oracle_logprobs(model, window)[range(len(window) - 1), window[1:]] for window in windows]
    return math.exp(-torch.cat(logprobs).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a dense model in one model.safetensors")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--formats", nargs="+", choices=[*FORMATS, *PACKED], default=[*FORMATS, *WEIGHT_ONLY])
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    folder = find_folder(args.model, patterns=["*.json", "model.safetensors"])
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(" ".join(args.text.read_text().split()))
    windows = torch.tensor(tokens[: args.tokens]).unfold(0, args.window, args.window).tolist()
    base = served(folder, windows, dtype=args.dtype)
    print(f"{args.dtype}, {len(windows)} windows of {args.window} tokens: {base:.3f}", flush=True)

    def report(title: str, perplexity: float) -> None:
        print(f"{title}: {perplexity:.3f} ({perplexity / base - 1:+.1%})", flush=True)

    for name in args.formats:
        with tempfile.TemporaryDirectory() as scratch:
            for file in ("config.json", "model.safetensors"):
                shutil.copyfile(folder / file, Path(scratch, file))
            if name in PACKED:
                values = {key: tensor.float() for key, tensor in pack_checkpoint(Path(scratch), PACKED[name]).items()}
                report(name, served(Path(scratch), windows, dtype=args.dtype))
                model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
                report("  dequantized, in transformers", plain(with_values(model, values), windows))
                continue
            values, flag = quantize_checkpoint(Path(scratch), LAYOUTS[name]), FORMATS[name]
            perplexity = served(folder if flag else Path(scratch), windows, quantization=flag, dtype=args.dtype)
            report(name, perplexity)
            if perplexity > NOTABLE * base:
                model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
                values = {key: tensor.float() for key, tensor in values.items()}
                report("  in transformers", plain(simulate(model, values, LAYOUTS[name]), windows))
                report("  only its weights", plain(simulate(model, values, LAYOUTS[name], skipped=".*"), windows))


if __name__ == "__main__":
    main()
