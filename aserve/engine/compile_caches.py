"""The compilers' caches on disk, which a crash, a full disk or a cleaner of old files may have damaged."""

import functools
import json
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")  # The magic, two tables' offsets, and each one's entry size and count.


@functools.cache
def forget_damaged_kernels(folder: str) -> None:
    """Triton would fail on such a kernel at every start. Without its list of files, it compiles the kernel again."""
    with suppress(OSError):  # Triton says best what is wrong with a folder that cannot be read or written.
        for listing in Path(folder).glob("*/__grp__*.json"):
            if not _is_intact(listing):
                listing.unlink(missing_ok=True)
                logger.warning("Triton's cache is damaged in %s; that kernel will be compiled again.", listing.parent)


def _is_intact(listing: Path) -> bool:
    try:
        paths = json.loads(listing.read_bytes())["child_paths"]
        if not paths.keys() <= set(os.listdir(listing.parent)):
            return False
        json.loads(listing.with_name(listing.name.removeprefix("__grp__")).read_bytes())
        return all(_is_whole_binary(listing.with_name(name)) for name in paths if name.endswith(".cubin"))
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, struct.error):
        return False


def _is_whole_binary(path: Path) -> bool:
    """The driver is not told a binary's size, and would read past the end of one that is cut short."""
    with path.open("rb") as file:
        magic, programs, sections, *sizes = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        return magic == _ELF_MAGIC and end <= file.seek(0, os.SEEK_END)


@contextmanager
def empty_inductor_cache() -> Iterator[None]:
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # Importing the compiler takes seconds.
    from torch._inductor.utils import clear_caches

    usual = cache_dir()
    with tempfile.TemporaryDirectory(prefix="aserve-inductor-") as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder  # Inductor has no other way to be told.
        clear_caches()
        try:
            yield
        finally:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = usual
            clear_caches()
