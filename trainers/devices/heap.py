"""glibc's heap, where the CPU profile keeps freed tensors, so that their pages need not be faulted in again."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of mallopt
_LARGE = 2**20

_kept_below = min(int(os.environ.get("MALLOC_MMAP_THRESHOLD_") or 0), 2**31 - 1)  # 0 leaves it to glibc


def spare() -> None:
    """From now on, large blocks go back to the kernel."""
    global _kept_below
    _kept_below = _LARGE
    _set(_TRIM_THRESHOLD, _LARGE)
    _set(_MMAP_THRESHOLD, _LARGE)


@contextlib.contextmanager
def not_growing() -> Iterator[None]:
    """Large blocks for which the heap has no room are mapped on their own, and leave nothing behind."""
    if _kept_below:
        _set(_MMAP_THRESHOLD, _LARGE)
    try:
        yield
    finally:
        if _kept_below:
            _set(_MMAP_THRESHOLD, _kept_below)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
