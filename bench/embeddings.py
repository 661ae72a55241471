"""Embeds the same texts through aserve's HTTP route and through sentence-transformers' `encode`, in turn.

    python -m bench.embeddings bert-large
    python -m bench.embeddings sentence-transformers/all-MiniLM-L6-v2 --texts 500 --longest 256

A shape gets random weights, which both sides load. The vectors are compared, so neither can be fast by being wrong.
"""

import argparse
import asyncio
import base64
import gc
import random
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import orjson
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from bench.server import BenchError, ask_gpu, connect, describe_cpu, launch, parse_arguments
from bench.shapes import SHAPES, made_up_tokenizer

_BERT_LARGE = {
    "model_type": "bert",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "vocab_size": 30522,
}
# By name, the config and the pooling.
EMBEDDER_SHAPES = {
    "bert-large": (_BERT_LARGE, "cls"),
    "qwen3-embedding-0.6b": (
        SHAPES["qwen3-0.6b"] | {"vocab_size": 151669, "max_position_embeddings": 32768},
        "lasttoken",
    ),
}
_SPECIAL_TOKENS = 2
_WARM_UP_TEXTS = 64


def save_random_embedder(shape: str, folder: str, dtype: torch.dtype, device: str) -> None:
    entries, pooling = EMBEDDER_SHAPES[shape]
    config = transformers.AutoConfig.for_model(**entries)
    with torch.device(device):
        transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer = made_up_tokenizer(config.vocab_size)
    ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="</s>").save_pretrained(folder)
    stages = [modules.Transformer(folder), modules.Pooling(config.hidden_size, pooling), modules.Normalize()]
    SentenceTransformer(modules=stages, device="cpu").save(f"{folder}/embedder", create_model_card=False)


def draw_texts(tokenizer: transformers.PreTrainedTokenizerBase, count: int, shortest: int, longest: int) -> list[str]:
    """Their lengths in tokens are spread evenly, special tokens included. Each word is one token."""
    words = [f" {tokenizer.decode([token]).strip()}" for token in range(2000, 12000)]
    ids = tokenizer(words, add_special_tokens=False).input_ids
    words = [word for word, own in zip(words, ids, strict=True) if len(own) == 1 and word[1:].isalpha()]
    draw = random.Random(0)
    return ["".join(draw.choices(words, k=draw.randint(shortest, longest) - _SPECIAL_TOKENS)) for _ in range(count)]


async def embed_over_http(port: int, texts: list[str], batch_size: int, concurrency: int) -> np.ndarray:
    vectors: list[np.ndarray | None] = [None] * len(texts)

    async def caller(starts: Iterator[int]) -> None:
        for start in starts:
            body = {"input": texts[start : start + batch_size], "encoding_format": "base64"}
            async with session.post("/v1/embeddings", data=orjson.dumps(body)) as reply:
                if reply.status != 200:
                    raise BenchError(await reply.text())
                for one in orjson.loads(await reply.read())["data"]:
                    vectors[start + one["index"]] = np.frombuffer(base64.b64decode(one["embedding"]), "<f4")

    async with connect(port) as session:
        starts = iter(range(0, len(texts), batch_size))
        await asyncio.gather(*(caller(starts) for _ in range(concurrency)))
    return np.stack(vectors)


async def compare(model: str, device: str, dtype: str, arguments: argparse.Namespace) -> None:
    library = SentenceTransformer(model, device=device, model_kwargs={"dtype": getattr(torch, dtype)})
    texts = draw_texts(library.tokenizer, arguments.texts + _WARM_UP_TEXTS, arguments.shortest, arguments.longest)
    warm_up, texts = texts[:_WARM_UP_TEXTS], texts[_WARM_UP_TEXTS:]
    library.encode(warm_up)
    rates = []
    for batch_size in arguments.library_batch_sizes:
        began = time.perf_counter()
        expected = library.encode(texts, batch_size=batch_size, show_progress_bar=False)
        rates.append(len(texts) / (time.perf_counter() - began))
        print(f"sentence-transformers, batches of {batch_size}: {rates[-1]:.1f} texts/s", flush=True)
    del library
    gc.collect()
    torch.cuda.empty_cache()

    flags = ["--model", model, "--device", device, "--dtype", dtype, *arguments.server_flags]
    async with launch(flags, arguments.server_log) as server:
        await embed_over_http(server.port, warm_up, arguments.batch_size, arguments.concurrency)
        began = time.perf_counter()
        vectors = await embed_over_http(server.port, texts, arguments.batch_size, arguments.concurrency)
        rate = len(texts) / (time.perf_counter() - began)
    cosine = torch.cosine_similarity(torch.from_numpy(vectors), torch.from_numpy(expected).float()).min()
    print(f"aserve over HTTP: {rate:.1f} texts/s, {rate / max(rates):.2f} times the best above")
    print(f"The lowest cosine between the two sides' vectors is {cosine:.6f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a folder, a hub model, or one of the shapes {', '.join(EMBEDDER_SHAPES)}")
    parser.add_argument("--texts", type=int, default=20_000)
    parser.add_argument("--shortest", type=int, default=16, help="in tokens")
    parser.add_argument("--longest", type=int, default=512, help="in tokens")
    parser.add_argument("--dtype", help="for both sides; by default bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--batch-size", type=int, default=32, help="texts in one HTTP request")
    parser.add_argument("--concurrency", type=int, default=16, help="HTTP requests at a time")
    parser.add_argument("--library-batch-sizes", type=int, nargs="+", default=[32, 128], help="its default is 32")
    arguments = parse_arguments(parser)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    hardware = ask_gpu("name") if device == "cuda" else describe_cpu()
    print(f"{arguments.texts} texts of {arguments.shortest} to {arguments.longest} tokens, {dtype}, {hardware}")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        if model in EMBEDDER_SHAPES:
            save_random_embedder(model, folder, getattr(torch, dtype), device)
            model = f"{folder}/embedder"
        asyncio.run(compare(model, device, dtype, arguments))


if __name__ == "__main__":
    main()
