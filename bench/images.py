"""Prompts with an image each, against text prompts of as many tokens, on random weights of Qwen3.5-9B's shapes."""

import argparse
import asyncio
import base64
import hashlib
import io
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

from bench.server import BenchError, ask_gpu, connect, describe_cpu, launch, parse_arguments
from bench.shapes import SHAPES
from bench.shapes import model_folder as text_model_folder
from bench.workloads import random_prompt

_TEXT_MODEL = "qwen3.5-9b"
_START, _END, _IMAGE = 248053, 248054, 248056
_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 4096,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_PROCESSOR = {
    "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_PIXELS_PER_TOKEN = 32 * 32
_QUESTION_TOKENS = 32


def model_folder(layers: int | None = None) -> Path:
    """The text model's config inside its wrapper's, with the image processor's beside it."""
    text_config = SHAPES[_TEXT_MODEL]
    if layers:
        text_config = text_config | {"num_hidden_layers": layers, "layer_types": text_config["layer_types"][:layers]}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text_config,
        "vision_config": _TOWER | {"depth": layers or _TOWER["depth"]},
        "image_token_id": _IMAGE,
        "vision_start_token_id": _START,
        "vision_end_token_id": _END,
    }
    text = json.dumps(config, indent=1)
    name = f"{_TEXT_MODEL}-vision-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    folder = Path(tempfile.gettempdir(), f"aserve-bench-{os.getuid()}", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "config.json").write_text(text)
    return folder


def photo(seed: int, side: int) -> str:
    """A JPEG in base64. Smooth shapes with grain give it a photograph's size, and so its time to decode."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    grainy = np.asarray(shapes) + rng.integers(-12, 13, (side, side, 1), np.int16)
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


class Traffic:
    """No prompt and no image comes twice, so neither cache helps."""

    def __init__(self, session: aiohttp.ClientSession, side: int) -> None:
        self._session = session
        self._side = side
        self._rng = random.Random(0)
        self.prompt_tokens = side * side // _PIXELS_PER_TOKEN + 2 + _QUESTION_TOKENS

    async def run(self, with_image: bool, count: int, streams: int, output: int) -> tuple[float, float]:
        """The median milliseconds to the first token, and the output tokens a second."""
        bodies, slots = [self._body(with_image, output) for _ in range(count)], asyncio.Semaphore(streams)

        async def one(body: bytes) -> float:
            async with slots:
                return await self._first_token_seconds(body, output)

        start = time.perf_counter()
        waits = await asyncio.gather(*map(one, bodies))
        return 1e3 * statistics.median(waits), count * output / (time.perf_counter() - start)

    def _body(self, with_image: bool, output: int) -> bytes:
        prompt: dict[str, object] = {"input_ids": random_prompt(self._rng, self.prompt_tokens)}
        if with_image:
            ids = [_START, _IMAGE, _END, *random_prompt(self._rng, _QUESTION_TOKENS)]
            prompt = {"input_ids": ids, "image_data": photo(self._rng.getrandbits(32), self._side)}
        params = {"max_new_tokens": output, "temperature": 0, "ignore_eos": True}
        return json.dumps({**prompt, "sampling_params": params, "stream": True}).encode()

    async def _first_token_seconds(self, body: bytes, output: int) -> float:
        start = time.perf_counter()
        async with self._session.post("/generate", data=body, headers={"Content-Type": "application/json"}) as reply:
            first = await reply.content.readany()
            seconds = time.perf_counter() - start
            events = (first + await reply.content.read()).split(b"data: ")
        meta = json.loads(events[-2]).get("meta_info", {}) if len(events) > 2 else {}
        if (meta.get("prompt_tokens"), meta.get("completion_tokens")) != (self.prompt_tokens, output):
            raise BenchError(f"HTTP {reply.status}, with the wrong number of tokens: {b''.join(events)[-400:]!r}")
        return seconds


async def compare(args: argparse.Namespace) -> None:
    flags = ["--model", str(model_folder(args.layers)), "--tokenizer-path", str(text_model_folder(_TEXT_MODEL))]
    flags += ["--load-format", "dummy", "--incremental-streaming-output", *args.server_flags]
    async with launch(flags, args.server_log) as server, connect(server.port) as session:
        traffic = Traffic(session, args.side)
        print(f"{ask_gpu('name') or describe_cpu()}; ready in {server.start_seconds:.1f} s.")
        print(f"{traffic.prompt_tokens} tokens in, with and without a JPEG of {args.side}x{args.side}.", flush=True)
        rates = {}
        for kind, with_image in (("text", False), ("image", True)):
            await traffic.run(with_image, 4, 4, 2)
            first_token_ms, _ = await traffic.run(with_image, 9, 1, 1)
            _, rates[kind] = await traffic.run(with_image, 3 * args.streams, args.streams, args.output_tokens)
            print(f"{kind}: first token {first_token_ms:.1f} ms; {args.streams} streams {rates[kind]:.1f} tok/s.")
        print(f"With images, {rates['image'] / rates['text']:.2f} of the rate of text.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of each image, a multiple of 32 from 256 on")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--layers", type=int, help="cut the model and its tower to this many layers")
    asyncio.run(compare(parse_arguments(parser)))


if __name__ == "__main__":
    main()
