"""Times one rank's share of DeepSeek-R1 at 16 ranks, on one GPU, with random int8 weights and no collectives.

python -m bench.rank_share
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from aserve.cli.stopwatch import Stopwatch
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings

R1: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}


class LoneRank(EngineSettings):
    """Rank 0 by itself. Its output is meaningless, but it does all the work that it would do in a cluster."""

    has_followers = False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=16)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--input-len", type=int, default=1024)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that overrides parts of R1's config.")
    parser.add_argument(
        "--collective-us", type=float, nargs="+", default=[25, 50, 100], help="Assumed costs of one collective."
    )
    arguments = parser.parse_args()
    config = R1 | arguments.config
    collectives = 2 * config["num_hidden_layers"] + 3  # Besides the layers': the embedding, the logits, the tokens.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        checkpoint = open_checkpoint(folder)
        settings = LoneRank(
            model=folder,
            tp_size=arguments.tp,
            load_format="dummy",
            quantization="w8a8_int8",
            context_length=arguments.input_len + arguments.output_len,
            max_running_requests=max(arguments.batches),
            disable_radix_cache=True,
            disable_prefill_cuda_graph=True,  # They take long to capture, and only decodes are timed.
        )
        watch = Stopwatch(settings, checkpoint)
        watch.thread.start()
        try:
            info: Any = watch.next_event()[1]
            device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
            print(f"One rank of {arguments.tp} on {device}: {info.memory['weights']} GiB of weights.\n")
            costs = " | ".join(f"Estimate at {cost:g} µs" for cost in arguments.collective_us)
            print(f"| Batch | Measured step | {costs} |\n|{'---|' * (2 + len(arguments.collective_us))}")
            for batch in arguments.batches:
                # A lone rank embeds only its own share of the vocabulary; other tokens would all be zeros.
                prompts = torch.randint(config["vocab_size"] // arguments.tp, (batch, arguments.input_len)).tolist()
                step = batch / statistics.median(watch.run(prompts, arguments.output_len)[1])
                rates = (batch / (step + collectives * cost / 1e6) for cost in arguments.collective_us)
                print(
                    f"| {batch} | {1e3 * step:.2f} ms | {' | '.join(f'{r:.0f} tokens/s' for r in rates)} |", flush=True
                )
        finally:
            watch.thread.close()


if __name__ == "__main__":
    main()
