"""Embeds the same texts through aserve's HTTP route and through sentence-transformers' `encode`, in turn.

    python -m bench.embeddings
    python -m bench.embeddings sentence-transformers/all-MiniLM-L6-v2 --texts 500 --longest 256

A shape gets random weights and a made-up tokenizer, which both sides load, so it needs no network. The vectors are
compared, so neither side can be fast by being wrong. It needs Linux.
"""

import argparse
import asyncio
import base64
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from bench.server import BenchError, Server, ask_gpu, connect, describe_cpu, launch, parse_arguments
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
_TEXTS_PER_WARM_UP = 40
_LEAST_COSINE = 0.99


def save_random_embedder(shape: str, folder: str, dtype: torch.dtype, device: str) -> str:
    entries, pooling = EMBEDDER_SHAPES[shape]
    config = transformers.AutoConfig.for_model(**entries)
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer = made_up_tokenizer(config.vocab_size)
    ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="</s>").save_pretrained(folder)
    stages = [modules.Transformer(folder), modules.Pooling(config.hidden_size, pooling), modules.Normalize()]
    SentenceTransformer(modules=stages, device="cpu").save(f"{folder}/embedder", create_model_card=False)
    return f"{folder}/embedder"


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


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def timed(side: str, seconds: dict[str, list[float]], *pids: int) -> Iterator[None]:
    """The CPU time is that of this process and of `pids`."""

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(map(cpu_seconds, (os.getpid(), *pids)))])

    began = clocks()
    yield
    wall, cpu = clocks() - began
    seconds.setdefault(side, []).append(wall)
    print(f"  {side}: {wall:.2f} s, {cpu:.2f} s of CPU", flush=True)


async def compare(library: SentenceTransformer, server: Server, arguments: argparse.Namespace) -> None:
    texts = draw_texts(library.tokenizer, arguments.texts, arguments.shortest, arguments.longest)
    embed = partial(embed_over_http, server.port, batch_size=arguments.batch_size, concurrency=arguments.concurrency)
    warm_up = texts[: max(len(texts) // _TEXTS_PER_WARM_UP, 1)]
    library.encode(warm_up, batch_size=max(arguments.library_batch_sizes), show_progress_bar=False)
    await embed(warm_up)
    seconds: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        for size in arguments.library_batch_sizes:
            with timed(f"encode(batch_size={size})", seconds):
                expected = library.encode(texts, batch_size=size, show_progress_bar=False)
        async with connect(server.port) as session:  # Or a decoder would find these texts in its prefix cache.
            await session.post("/flush_cache?timeout=10", raise_for_status=True)
        with timed("aserve", seconds, server.process.pid):
            vectors = await embed(texts)

    rates = {side: len(texts) / statistics.median(times) for side, times in seconds.items()}
    rate = rates.pop("aserve")
    for side, other in rates.items():
        print(f"  aserve's {rate:.1f} texts/s are {rate / other:.2f} times the {other:.1f} of {side}.")
    ours, theirs = torch.from_numpy(vectors), torch.from_numpy(expected).float()
    same, different = torch.cosine_similarity(ours, theirs), torch.cosine_similarity(ours, theirs.roll(1, 0))
    print(
        f"  Cosines between the sides: {same.min():.6f} at least; for other texts, {different.median():.6f} typically."
    )
    if not same.min() > max(_LEAST_COSINE, different.median()):
        raise BenchError("the two sides' vectors differ")


async def compare_all(folders: dict[str, str], device: str, dtype: str, arguments: argparse.Namespace) -> None:
    """Everything loads side by side, and is idle while something else is timed."""
    flags = ["--device", device, "--dtype", dtype]
    if device == "cuda":  # A decoder's KV pool would leave the library no memory.
        flags += ["--max-total-tokens", "65536"]

    def load_libraries() -> list[SentenceTransformer]:
        options = {"dtype": getattr(torch, dtype)}
        return [SentenceTransformer(folder, device=device, model_kwargs=dict(options)) for folder in folders.values()]

    async with AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as group:
            launches = (
                launch(["--model", folder, *flags, *arguments.server_flags], arguments.server_log)
                for folder in folders.values()
            )
            servers = [group.create_task(stack.enter_async_context(one)) for one in launches]
            libraries = group.create_task(asyncio.to_thread(load_libraries))
        for name, library, server in zip(folders, libraries.result(), servers, strict=True):
            print(f"{name}, whose server started in {server.result().start_seconds:.0f} s", flush=True)
            await compare(library, server.result(), arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=list(EMBEDDER_SHAPES), help="folders, hub models or shapes; by default %(default)s"
    )
    parser.add_argument("--texts", type=int, default=20_000)
    parser.add_argument("--shortest", type=int, default=16, help="in tokens")
    parser.add_argument("--longest", type=int, default=512, help="in tokens")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each side; the medians are compared")
    parser.add_argument("--dtype", help="for both sides; by default bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--batch-size", type=int, default=32, help="texts in one HTTP request")
    parser.add_argument("--concurrency", type=int, default=16, help="HTTP requests at a time")
    parser.add_argument("--library-batch-sizes", type=int, nargs="+", default=[32, 128], help="its default is 32")
    arguments = parse_arguments(parser)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    hardware = ask_gpu("name") if device == "cuda" else describe_cpu()
    print(f"{arguments.texts} texts of {arguments.shortest} to {arguments.longest} tokens, {dtype}, {hardware}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        folders = {
            name: save_random_embedder(name, f"{root}/{name}", getattr(torch, dtype), device)
            if name in EMBEDDER_SHAPES
            else name
            for name in arguments.models
        }
        asyncio.run(compare_all(folders, device, dtype, arguments))


if __name__ == "__main__":
    main()
