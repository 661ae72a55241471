import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.serving import serving
from tests.tiny import oracle_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Explain how a rainbow forms.",
    "Write a short story about a lighthouse.",
    "Give me a recipe for pancakes.",
    "Write a Python function that reverses a string.",
    "Why do we have seasons?",
]


@pytest.mark.gpu
@pytest.mark.hub
async def test_a_streamed_chat_in_bfloat16_is_as_close_to_float32_as_transformers():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    exact, narrow = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=t).cuda() for t in (torch.float32, torch.bfloat16)
    )
    ours, theirs, texts = [], [], []
    async with serving(MODEL, device="auto", dtype="auto") as client:
        info = await client.json("/server_info")
        assert (info["dtype"], info["device"]) == ("bfloat16", "cuda:0")
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            options = {"max_tokens": 150, "temperature": 0, "logprobs": True, "return_token_ids": True}
            choices = [
                e["choices"][0] for e in await client.events("/v1/chat/completions", {"messages": messages, **options})
            ]
            tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
            logprobs = [
                entry["logprob"] for c in choices for entry in (c.get("logprobs") or {"content": ()})["content"]
            ]
            texts.append("".join(choice["delta"].get("content") or "" for choice in choices))

            prompt = tokenizer(
                tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            ).input_ids
            places = (torch.arange(len(tokens)) + len(prompt) - 1, torch.tensor(tokens))
            expected = oracle_logprobs(exact, prompt + tokens)[places]
            ours += (torch.tensor(logprobs) - expected).abs().tolist()
            theirs += (oracle_logprobs(narrow, prompt + tokens)[places] - expected).abs().tolist()
    errors = {
        name: (math.fsum(values) / len(values), max(values))
        for name, values in [("aserve", ours), ("transformers", theirs)]
    }
    print(f"Mean and largest error over {len(ours)} logprobs: {errors}")
    assert "Paris" in texts[0]
    assert errors["aserve"][0] <= errors["transformers"][0]
