"""Triton's cache after damage. Inductor's is in test_compile.py."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from aserve.engine.compile_caches import forget_damaged_kernels
from aserve.engine.startup.device import on_device

DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


def mark(out):
    tl.store(out, 1)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compiles for a GPU that need not be there, as a new process would: with no cache but that on disk."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(triton.JITFunction(mark), {"out": "*i32"})
    return functools.partial(triton.compile, source, GPUTarget("cuda", 90, 32))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["__grp__mark.json", "mark.json", "mark.cubin"])
def test_a_damaged_kernel_is_compiled_again(tmp_path, build, name, damage):
    expected = build().kernel
    DAMAGES[damage](*tmp_path.glob(f"*/{name}"))
    forget_damaged_kernels(str(tmp_path))
    assert build().kernel == expected


def test_an_intact_kernel_is_kept(tmp_path, build):
    build()
    before = set(tmp_path.rglob("*"))
    forget_damaged_kernels(str(tmp_path))
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.gpu
def test_an_engine_looks_before_it_launches(tmp_path, build):
    def start():
        with on_device(torch.device("cuda", 0)):
            return build().kernel

    expected = build().kernel
    DAMAGES["emptied"](*tmp_path.glob("*/mark.cubin"))
    with ThreadPoolExecutor(1) as thread:  # An engine's thread gets a stream of its own.
        assert thread.submit(start).result() == expected
