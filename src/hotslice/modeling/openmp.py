"""Running a kernel on torch's own OpenMP threads.

Those threads spin between operations, so a second pool would compete with them for the cores.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_ThreadFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_TASKS_PER_THREAD = 4


def run_in_parallel(kernel: Callable[[int, int], None], item_count: int) -> None:
    """Call `kernel(start, stop)` on ranges that cover `item_count`. It must release the GIL."""
    thread_count = torch.get_num_threads()
    step = max(item_count // (thread_count * _TASKS_PER_THREAD), 1)
    starts = iter(range(0, item_count, step))
    errors: list[BaseException] = []
    started_threads = set()

    def run_tasks(_: object) -> None:
        try:
            started_threads.add(threading.get_ident())
            for start in starts:
                kernel(start, min(start + step, item_count))
        except BaseException as error:  # ctypes would print and discard it, even an interrupt.
            errors.append(error)

    find_parallel_region()(_ThreadFunction(run_tasks), None, thread_count, 0)
    if errors:
        raise errors[0]
    if threading.get_ident() not in started_threads:  # A signal handler raised before the `try`.
        raise KeyboardInterrupt


@cache
def find_parallel_region() -> Any:
    """Return `GOMP_parallel` of the OpenMP runtime that torch links to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
