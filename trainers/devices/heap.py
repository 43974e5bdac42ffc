"""glibc's heap, where the CPU profile keeps freed tensors, so that their pages need not be faulted in again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of mallopt
_LARGE = 2**20


def spare() -> None:
    """From now on, large blocks go back to the kernel."""
    _set(_TRIM_THRESHOLD, _LARGE)
    _set(_MMAP_THRESHOLD, _LARGE)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
