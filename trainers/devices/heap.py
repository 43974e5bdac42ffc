"""glibc's heap, where the CPU profile keeps freed tensors, so that their pages need not be faulted in again."""

import ctypes
import platform

# The options of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_LARGE_BYTES = 2**20


def release_large_blocks() -> None:
    """From now on, have large blocks go back to the kernel when they are freed."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
