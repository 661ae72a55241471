"""FlashInfer's kernels are built by nvcc, one library for each kind of head. This builds them, and finds built ones.

FlashInfer trusts its own cache only after ninja has compared file times, so a copied cache is built again. Finished
libraries are therefore kept in folders of their own, where they are found without importing anything.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aserve.attention.base import AttentionSpec
from aserve.errors import StartError

logger = logging.getLogger(__name__)

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


class Library(NamedTuple):
    generation: str  # "fa2" runs on every GPU, "fa3" on Hopper only.
    dtype: torch.dtype
    head_dim: int
    v_head_dim: int
    latent: bool
    window: bool
    softcap: bool

    @classmethod
    def of(cls, spec: AttentionSpec, generation: str) -> "Library":
        options = (spec.latent, spec.window is not None, spec.softcap is not None)
        return cls(generation, spec.dtype, spec.head_dim, spec.v_head_dim, *options)

    def __str__(self) -> str:
        options = [name for name in ("latent", "window", "softcap") if getattr(self, name)]
        return "-".join([self.generation, str(self.dtype).removeprefix("torch."), str(self.head_dim), *options])

    def folder(self, capability: int) -> Path:
        base = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home()) / ".cache" / "flashinfer"
        return base / metadata.version("flashinfer-python") / "aserve" / f"sm{capability}" / str(self)

    def is_built(self, capability: int) -> bool:
        try:
            return any(self.folder(capability).glob("*/*.so"))
        except (metadata.PackageNotFoundError, OSError, RuntimeError):  # The last is for a user without a home.
            return False

    @contextmanager
    def offered(self, capability: int) -> Iterator[None]:
        """Within this, FlashInfer takes the library as it is. It then keeps it for the life of the process."""
        import tvm_ffi
        from flashinfer.jit import env

        folder = self.folder(capability)
        for path in folder.glob("*/*.so"):
            tvm_ffi.load_module(str(path))  # FlashInfer would answer a damaged file with minutes of nvcc.
        usual, env.FLASHINFER_AOT_DIR = env.FLASHINFER_AOT_DIR, folder
        try:
            yield
        finally:
            env.FLASHINFER_AOT_DIR = usual


def device_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def target_capabilities() -> set[int]:
    """The GPUs that FlashInfer builds for."""
    listed = os.environ.get("FLASHINFER_CUDA_ARCH_LIST")
    if listed is None:
        return {device_capability(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    try:
        return {round(10 * float(word.rstrip("af"))) for word in listed.split()}
    except ValueError:
        raise StartError(f"FLASHINFER_CUDA_ARCH_LIST is {listed!r}; write it like '8.0 9.0a'.") from None


def missing_package() -> str | None:
    return None if util.find_spec("flashinfer") else "it is not installed (pip install flashinfer-python)"


def missing_tool() -> str | None:
    """Why no library can be built, as a clause."""
    if util.find_spec("flashinfer_jit_cache"):  # FlashInfer's own package of finished libraries.
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not (shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which(_USUAL_NVCC)):
        return "building its kernels needs nvcc (install the CUDA toolkit, or set CUDA_HOME)"
    return None if shutil.which("ninja") else "building its kernels needs ninja on the PATH"


def build_libraries(libraries: Collection[Library], capabilities: Collection[int]) -> None:
    """Builds the missing ones side by side."""
    missing = {
        library: lacking
        for library in libraries
        if (lacking := [c for c in capabilities if runs_on(library.generation, c) and not library.is_built(c)])
    }
    if not missing:
        return
    if obstacle := missing_package() or missing_tool():
        raise StartError(f"FlashInfer cannot be used, because {obstacle}.")
    logger.info("Building FlashInfer's %s, once; this can take minutes.", ", ".join(map(str, missing)))
    recipes = [_recipe(library) for library in missing]
    with ThreadPoolExecutor(len(missing)) as pool:
        list(pool.map(_build, missing, recipes, missing.values()))


def runs_on(generation: str, capability: int) -> bool:
    return capability == 90 if generation == "fa3" else capability >= 80


def _recipe(library: Library) -> Any:
    from flashinfer.jit.attention import modules

    generation, dtype, head_dim, v_head_dim, latent, window, softcap = library
    types = (dtype, dtype, dtype, torch.int32)
    if latent:
        return modules.gen_batch_mla_module(generation, *types, v_head_dim, head_dim - v_head_dim, False)
    generate = modules.gen_batch_prefill_module
    if generation == "fa2":  # From 0.7 on, the wrapper loads a smaller library than the public generator makes.
        generate = getattr(modules, "_gen_batch_prefill_primary_module", generate)
    return generate(generation, *types, head_dim, v_head_dim, 0, window, softcap, False)


def _build(library: Library, recipe: Any, capabilities: list[int]) -> None:
    began = time.monotonic()
    if not recipe.is_aot:
        try:
            recipe.build(need_lock=True)
        except RuntimeError as error:
            lines = str(error).splitlines()
            cause = next((line for line in lines if "error" in line and len(line) < 400), lines[0])
            raise StartError(f"nvcc could not build FlashInfer's {library}: {cause.strip()}") from error
    for capability in capabilities:
        folder = library.folder(capability) / recipe.name
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Another launch must never see half a file.
            os.replace(shutil.copy(recipe.get_library_path(), scratch), folder / f"{recipe.name}.so")
    logger.info("Built %s in %.0f s.", library, time.monotonic() - began)
