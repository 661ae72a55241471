"""Process-wide tuning, which the command applies and an embedding host may."""

import atexit
import gc
import sys


def tune_process() -> None:
    """Keep Python from holding up the engine thread. Call it once the engine has started.

    Threads then take turns every 0.5 ms instead of every 5 ms, and the garbage collector stops
    visiting the objects that exist now, which would pause everything for about 100 ms each time.
    """
    sys.setswitchinterval(0.0005)
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports the frozen objects as leaks.
