"""Ask a vision-language model about image files, with no server.

python examples/images.py "What is in this photo?" photo.jpg
"""

import argparse
from pathlib import Path

import aserve


def ask_about(model: str, files: list[Path], question: str, **settings: object) -> str:
    content = [*({"type": "image", "image": file} for file in files), {"type": "text", "text": question}]
    with aserve.LLM(model, **settings) as llm:
        return llm.chat([{"role": "user", "content": content}], temperature=0, max_tokens=128).text


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    print(ask_about(arguments.model, arguments.files, arguments.question))
