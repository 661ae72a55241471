"""Shortcuts that make `aserve serve` ready sooner. They affect the whole process, so only the command takes them."""

import contextlib
import ctypes
import sys
import threading
from importlib import import_module

from aserve.settings import Settings


def wake_gpu(settings: Settings) -> None:
    """Does the slow first steps that need no GIL, in the background, while Python is busy importing."""
    if _may_use_gpu(settings):
        threading.Thread(target=_wake_first_gpu, name="aserve-wake-gpu", daemon=True).start()


def _may_use_gpu(settings: Settings) -> bool:
    return settings.device.lower() in ("auto", "cuda") and not settings.node_rank


def _wake_first_gpu() -> None:
    """Whatever fails here fails again when the engine starts, and is explained there."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")  # Through torch, these calls would hold the GIL.
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def hash_triton(settings: Settings) -> None:
    """Triton hashes its own library before the first launch, mostly without the GIL, so this can run beside imports."""
    if _may_use_gpu(settings):
        with contextlib.suppress(OSError):  # Without a driver there will be no launch.
            ctypes.CDLL("libcuda.so.1")
            import_module("triton.runtime.cache").triton_key()


def import_transformers(trust_remote_code: bool) -> None:
    """Leaves out what some of its releases import for features that aserve never uses."""
    # transformers caches which packages are installed, so hiding one after its import would break later imports.
    if "transformers" in sys.modules:
        return
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]  # With SciPy and pandas.
    # LlamaConfig imports torchvision, and so torch._dynamo. aserve resizes with Pillow, but remote code may need it.
    if not trust_remote_code:
        sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    # The module behind AutoTokenizer takes this class, and so torch._dynamo, only to give remote models a `generate`.
    lazy_names = vars(import_module("transformers.generation"))
    lazy_names["GenerationMixin"] = type("GenerationMixin", (), {})
    try:
        import_module("transformers.models.auto.auto_factory")
    finally:
        del lazy_names["GenerationMixin"]
