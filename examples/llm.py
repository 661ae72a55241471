"""Ask several questions at once, without a server or asyncio.

python examples/llm.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import aserve

QUESTIONS = ["What is the capital of France?", "Name a prime number.", "Why is the sky blue?"]


def ask_all(model: str, **settings: object) -> None:
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with aserve.LLM(model, **settings) as llm:
        completions = llm.chat(conversations, max_tokens=64, temperature=0)
    for question, completion in zip(QUESTIONS, completions, strict=True):
        print(f"{question}\n{completion.text}\n")


if __name__ == "__main__":
    ask_all(sys.argv[1])
