"""Teach a model to answer in digits, with the trainer and the engine in one process.

python examples/policy_gradient.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aserve

PROMPT = "My favourite things are"
TOKENS = 8


class Progress(NamedTuple):
    reward: float
    logprob_gap: float  # The largest, between the engine and the trainer.


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


async def train(name: str, steps: int = 8, samples: int = 32) -> AsyncIterator[Progress]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5)
    prompt = AutoTokenizer.from_pretrained(name).encode(PROMPT)

    async with aserve.Engine(name, dtype="float32", max_total_tokens=4096, seed=0) as engine:
        for step in range(steps):
            calls = (engine.generate(prompt, max_tokens=TOKENS, ignore_eos=True, logprobs=True) for _ in range(samples))
            rollouts = await asyncio.gather(*calls)
            await engine.release_memory_occupation(["kv_cache"])  # A larger model would release its weights too.

            ids = torch.tensor([prompt + rollout.token_ids for rollout in rollouts], device=device)
            logits = model(ids[:, :-1]).logits[:, -TOKENS:]
            logprobs = logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None])[..., 0]
            sampled = logprobs.new_tensor([[entry.logprob for entry in rollout.logprobs] for rollout in rollouts])
            rewards = logprobs.new_tensor([reward(rollout.text) for rollout in rollouts])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            (-advantages * logprobs.mean(1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            await engine.update_weights(model.named_parameters(), weight_version=str(step + 1))
            await engine.resume_memory_occupation()
            yield Progress(rewards.mean().item(), (logprobs - sampled).abs().max().item())


async def main(name: str) -> None:
    async for progress in train(name):
        print(f"reward {progress.reward:.3f}, logprobs differ by {progress.logprob_gap:.1e}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
