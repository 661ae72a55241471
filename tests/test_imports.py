"""Imports run one way, and the light parts stay light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = {"settings", "messages", "errors"}
# The API reads a checkpoint's description and the version, and neither leads back to it.
OPEN_TO_ALL = ("aserve.checkpoint.folder.", "aserve.__version__")
# Each part may import those listed, whatever they may import, and the shared ones.
BELOW = {
    "__main__": {"cli"},
    "cli": {"__init__"},
    "__init__": {"app", "offline", "client", "process"},
    "offline": {"client"},
    "process": set(),
    "app": {"client", "actors"},
    "client": {"actors"},
    "actors": {"http", "engine"},
    "http": {"observability"},
    "observability": {"api"},
    "api": {"tokenization"},
    "tokenization": set(),
    "engine": {"scheduling", "models"},
    "scheduling": set(),
    "models": {"checkpoint"},
    "checkpoint": {"layers"},
    "layers": {"attention"},
    "attention": {"kernels"},
    "kernels": set(),
} | {part: set() for part in SHARED}
PARTS = {path.stem for path in (ROOT / "aserve").iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}


def reachable(part):
    return {part}.union(*map(reachable, BELOW[part]))


def modules_of(part):
    return sorted([*ROOT.glob(f"aserve/{part}.py"), *ROOT.glob(f"aserve/{part}/**/*.py")])


def imported_names(path):
    """Including imports inside functions and those made only for type checking."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_parts(path):
    for top, _, rest in (name.partition(".") for name in imported_names(path) if not name.startswith(OPEN_TO_ALL)):
        if top == "aserve":
            yield part if (part := rest.partition(".")[0]) in PARTS else "__init__"


def loaded_by(*arguments):
    """What a new interpreter prints, and the top-level packages that it imports."""
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return result.stdout, {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


def test_every_part_has_a_place():
    assert not PARTS - set(BELOW)


@pytest.mark.parametrize("part", sorted(BELOW))
def test_imports_run_one_way(part):
    allowed = reachable(part) | SHARED
    upward = [(path.name, other) for path in modules_of(part) for other in imported_parts(path) if other not in allowed]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("aserve/**/*.py")}
    graph = {
        module: {part for name in imported_names(path) for part in (name, name.rpartition(".")[0]) if part in paths}
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_scheduling_needs_no_torch():
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in modules_of("scheduling")]
    _, packages = loaded_by("-c", f"import {', '.join(modules)}")
    assert "aserve" in packages
    assert not packages & {"torch", "triton", "transformers"}


def test_help_needs_neither_torch_nor_transformers():
    output, packages = loaded_by("-m", "aserve", "--help")
    assert "--model" in output
    assert "aserve" in packages
    assert not packages & {"torch", "triton", "transformers"}


def test_triton_is_hashed_ahead_where_there_is_a_driver():
    script = """
import ctypes
from aserve.cli.head_start import hash_triton
from aserve.settings import Settings
ctypes.CDLL = lambda name: None
hash_triton(Settings(model="any"))
from triton.runtime.cache import triton_key
print(triton_key.cache_info().currsize)
"""
    assert loaded_by("-c", script)[0].split() == ["1"]


def test_the_command_reaches_a_config_and_a_tokenizer_without_the_compiler_and_leaves_transformers_whole():
    script = """
import sys
from aserve.cli.head_start import import_transformers
import_transformers(trust_remote_code=False)
import aserve.engine.thread, aserve.tokenization.loading
from transformers import LlamaConfig
print("torch._dynamo" in sys.modules)
from transformers.generation import GenerationMixin
print(hasattr(GenerationMixin, "generate"))
"""
    assert loaded_by("-c", script)[0].split() == ["False", "True"]
