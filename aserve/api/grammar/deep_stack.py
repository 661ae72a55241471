"""A thread with room for llguidance's recursion, which would otherwise overflow the stack and kill the process."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from aserve.api.errors import Unavailable

T = TypeVar("T")

# llguidance recurses for each link of a chain of rules or `$ref`s. The deepest schemas that it accepts use 200 MiB.
_STACK_BYTES = 512 << 20

_Attributes = ctypes.c_long * 32  # Larger than any C library's pthread_attr_t.
_StartRoutine = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


def run_on_deep_stack(work: Callable[[], T]) -> T:
    """Only touched pages take memory, and the thread returns them as it ends.

    It is made through pthreads, because `threading.stack_size` would apply to a host application's new threads too.
    """
    result: Future[T] = Future()

    @_StartRoutine
    def run(_: object) -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    libc, attributes, thread = ctypes.CDLL(None), _Attributes(), ctypes.c_void_p()
    libc.pthread_attr_init(attributes)
    code = libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    code = code or libc.pthread_create(ctypes.byref(thread), attributes, run, None)
    libc.pthread_attr_destroy(attributes)
    if code:
        raise Unavailable(f"No thread could be started to compile the grammar: {os.strerror(code)}.")
    libc.pthread_join(thread, None)
    return result.result()
