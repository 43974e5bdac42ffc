"""Which hosted call has its process's main thread. The rank can read that even once the process hangs or has died."""

import mmap
import os
import struct
import time

_LAYOUT = struct.Struct("dq")  # Since when, and the call's id or -1.


class RunningCall:
    """A few bytes of memory that the rank and the process share."""

    def __init__(self, path: str | None = None) -> None:
        """The rank makes a new one, and the process opens that by its `path`."""
        self._descriptor = os.open(path, os.O_RDWR) if path else os.memfd_create("running")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        os.ftruncate(self._descriptor, _LAYOUT.size)
        self._memory = mmap.mmap(self._descriptor, _LAYOUT.size)

    def set(self, call_id: int | None) -> None:
        self._memory[:] = _LAYOUT.pack(time.monotonic(), -1 if call_id is None else call_id)

    def get(self) -> tuple[int | None, float]:
        """Return the call's id, and since when it has had the thread."""
        since, call_id = _LAYOUT.unpack(self._memory[:])
        return None if call_id < 0 else call_id, since

    def close(self) -> None:
        self._memory.close()
        os.close(self._descriptor)
