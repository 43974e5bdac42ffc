"""Where a step's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from trainers.devices import Device


class Timer:
    """Adds up the seconds of each phase, including the work that a phase has queued on the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._device.synchronize()
        self._seconds[f"timing/{phase}"] += time.perf_counter() - start

    def pop_seconds(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call, as metrics."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
