"""Compiles every kernel that a model's steps launch, for a GPU that need not be there.

    python -m tests.kernels.offline 90 FOLDER...

The engine's own runner makes the launches, on tensors without memory. Each kernel's resources are printed as JSON.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

CHIPS = {80: (108, 166912), 86: (84, 101376), 90: (132, 232448)}  # Multiprocessors, shared bytes.
STEPS = [(1, 0), (32, 0), (100, 0), (300, 3000)]  # Decodes, prompt tokens.


def compile_instead_of_launching(capability):
    """Returns the dictionary that will collect the kernels."""
    processors, shared = CHIPS[capability]
    properties = {"multiprocessor_count": processors, "max_shared_mem": shared}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            utils=SimpleNamespace(get_device_properties=lambda index: properties),
        )
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    torch.Tensor.is_cuda = property(lambda self: True)
    return kernels


def launch_steps(folder):
    from aserve.attention.choice import Choice
    from aserve.attention.triton import TritonBackend
    from aserve.engine.plan import resolve_plan
    from aserve.engine.runner import Runner
    from aserve.models.checkpoint import open_checkpoint
    from aserve.models.loader import outline_model
    from aserve.settings.engine import EngineSettings

    checkpoint = open_checkpoint(folder)
    sizes = {"max_running_requests": 512, "chunked_prefill_size": 8192}
    plan = resolve_plan(EngineSettings(model=folder, device="cpu", dtype="bfloat16", **sizes), checkpoint)
    limits = replace(plan.limits, device=torch.device("meta"))
    plan = replace(plan, limits=limits, attention=dict.fromkeys(plan.attention, Choice(TritonBackend)))
    runner = Runner(plan, outline_model(checkpoint, plan.dtype, limits.context_length)[0])
    runner._send_results = lambda flight: None
    runner.allocate_cache(1)
    for step in STEPS:
        runner.rehearse(*step)


if __name__ == "__main__":
    compiled = compile_instead_of_launching(int(sys.argv[1]))
    for path in sys.argv[2:]:
        launch_steps(path)
    for kernel in compiled.values():
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}))
