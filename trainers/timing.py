"""Where a step's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from trainers.devices import Device


class Timer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._device.synchronize()
        self._seconds[f"timing/{phase}"] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call, as metrics."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds
