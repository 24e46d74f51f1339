"""Tuning glibc's allocator for many large, short-lived tensors."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def retain_freed_memory() -> None:
    """Reuse freed blocks, which saves a page fault for each page of each temporary tensor.

    This affects the whole process, so only a program's entry point should call it.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Larger blocks, such as a large model's matrices, would fragment the heap layer by layer.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
