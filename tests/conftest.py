import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined.


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _interpreter_masks():
    """Triton 3.9's interpreter holds some masks as integers, which its own loads and stores then refuse."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def as_bool(mask):
        return interpreter.TensorHandle(np.asarray(mask.data, bool), interpreter.tl.int1)

    def masked_load(self, pointers, mask, *args, **kwargs):
        return load(self, pointers, as_bool(mask), *args, **kwargs)

    def masked_store(self, pointers, value, mask, *args, **kwargs):
        return store(self, pointers, value, as_bool(mask), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", masked_load)
        patch.setattr(builder, "create_masked_store", masked_store)
        yield


@pytest.fixture(scope="session", autouse=True)
def _interpreter_loop_bounds():
    """Triton 3.6's interpreter calls int() on arrays of one element, which NumPy 2.4 no longer allows."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)
        yield
