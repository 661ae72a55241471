"""Measure how fast a start reads real checkpoint files from the page cache. Their weights are random."""

import argparse
import asyncio
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.server import launch, parse_arguments
from bench.shapes import SHAPES, model_folder
from bench.training import meta_model


def write_checkpoint(folder: Path) -> int:
    """In shards of about 4 GB, as they are published. Returns their size in bytes."""
    shapes = {name: parameter.shape for name, parameter in meta_model(folder).named_parameters()}
    block = torch.empty(1 << 20, dtype=torch.bfloat16).uniform_(-0.02, 0.02)  # Repeating is faster than drawing.
    shards: dict[str, list[str]] = {}
    size = 0
    for name, shape in shapes.items():
        shards.setdefault(f"model-{size // 4_000_000_000:05}.safetensors", []).append(name)
        size += shape.numel() * block.itemsize

    def tensor(shape: torch.Size) -> torch.Tensor:
        return block.repeat(-(-shape.numel() // len(block)))[: shape.numel()].view(shape)

    for file, names in shards.items():
        save_file({name: tensor(shapes[name]) for name in names}, folder / file)
    weight_map = {name: file for file, names in shards.items() for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return size


async def measure(folder: Path, size: int, args: argparse.Namespace) -> None:
    with tempfile.NamedTemporaryFile() as file:
        log = args.server_log or Path(file.name)
        async with launch(["--model", str(folder), *args.server_flags], log) as server:
            seconds = float(re.findall(r"Loading took ([\d.]+) s", log.read_text())[-1])
    rate = f"{size / 1e9:.1f} GB in {seconds} s, {size / seconds / 1e9:.1f} GB/s"
    print(f"{args.model}: {rate}; healthy after {server.start_seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    args = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(model_folder(args.model, args.layers), Path(parent, "model"))
        asyncio.run(measure(folder, write_checkpoint(folder), args))


if __name__ == "__main__":
    main()
