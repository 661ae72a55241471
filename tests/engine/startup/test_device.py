"""Triton's cache after damage. Inductor's is in test_compile.py."""

import functools
import shutil

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from aserve.engine.startup.device import naming_triton_cache
from aserve.errors import StartError

DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


def mark(out):
    tl.store(out, 1)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compiles for a GPU that need not be there, as a new process would: with no cache but that on disk."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(triton.JITFunction(mark), {"out": "*i32"})
    return naming_triton_cache()(functools.partial(triton.compile, source, GPUTarget("cuda", 90, 32)))


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_metadata_is_one_sentence_whose_remedy_works(tmp_path, build, damage):
    expected = build().kernel
    DAMAGES[damage](*tmp_path.glob("*/mark.json"))
    with pytest.raises(StartError, match=f"delete its cache in {tmp_path}"):
        build()
    shutil.rmtree(tmp_path)
    assert build().kernel == expected


@pytest.mark.gpu
@pytest.mark.parametrize("damage", ["emptied", "zeroed"])
def test_a_damaged_binary_is_one_sentence(tmp_path, build, damage):
    build()
    DAMAGES[damage](*tmp_path.glob("*/mark.cubin"))
    with pytest.raises(StartError, match=f"delete its cache in {tmp_path}"), naming_triton_cache():
        build()[(1, 1, 1)]


def test_other_errors_pass():
    with pytest.raises(ZeroDivisionError), naming_triton_cache():
        print(1 / 0)
