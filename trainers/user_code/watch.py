"""Whether the calls of a sync function can overlap.

Threads would break a function that sets signals or is not thread-safe, so its calls overlap in forked processes.
Those would break one that keeps a count or a scratch file, and swamp the machine with one that computes. So a
function is forked only after it has been seen to do nothing but wait, as a judge behind an API does.
"""

import contextlib
import itertools
import os
import reprlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import psutil

LEAST_SECONDS = 0.02  # A faster call has too little to gain.
LEAST_WAITING = 10  # A call's time over its CPU time.
FORK_BYTES = 32 * 2**20  # What a forked interpreter soon has of its own.
MEMORY_SHARE = 0.25  # Of the node's free memory, for the forks of all its ranks.

_EFFECTS = frozenset({"subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "sqlite3.connect"})
_DATA = (int, float, str, list, dict, set, deque, itertools.count)


def held() -> tuple[int, int]:
    """Return the numbers of open files and of threads. Forks would share the first, and lose the second."""
    return psutil.Process().num_fds(), threading.active_count()


class Watch:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.forks = 1  # How many would help, as of the last call.
        self._function = function
        self._bytes = psutil.Process().memory_info().rss
        self._has_effects = False
        self._state: list[Any] | None = None
        sys.addaudithook(self._audit)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        start, cpu_start = time.monotonic(), time.process_time()
        yield
        seconds = time.monotonic() - start
        waiting = seconds / max(time.process_time() - cpu_start, 1e-6)
        self.forks = 1
        if self._has_effects or seconds < LEAST_SECONDS or waiting < LEAST_WAITING:
            return
        before, self._state = self._state, self._variables()
        if before == self._state:
            # Together they keep about one core busy.
            self.forks = max(1, min(int(waiting), self._room()))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            overwrites = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
            if overwrites and not isinstance(path, int) and "__pycache__" not in str(path):
                self._has_effects = True
        elif event in _EFFECTS:
            self._has_effects = True

    def _variables(self) -> list[Any]:
        """Return a summary of the data that the function, its module and that module's objects keep between calls."""
        function = self._function
        module = getattr(function, "__module__", "")
        values = [getattr(function, "__self__", function), *_attributes(sys.modules.get(module))]
        values += getattr(function, "__defaults__", None) or ()
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # It is empty.
                values.append(cell.cell_contents)
        for own in [value for value in values if value is function or type(value).__module__ == module]:
            values += _attributes(own)
        data = [value for value in values if isinstance(value, _DATA)]
        return [(reprlib.repr(value), len(value) if hasattr(value, "__len__") else 0) for value in data]

    def _room(self) -> int:
        grown = max(0, psutil.Process().memory_info().rss - self._bytes)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return int(MEMORY_SHARE * psutil.virtual_memory().available / ranks / (FORK_BYTES + grown))


def _attributes(holder: Any) -> list[Any]:
    return list(getattr(holder, "__dict__", {}).values())
