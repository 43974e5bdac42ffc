"""Every rank sends the first one a letter, and gets its answer. It goes through the store, and so from any thread."""

import json
import time
from collections.abc import Callable
from typing import Any

from trainers.config.errors import Crash
from trainers.distributed.coordinator import StoreCoordinator

FIRST_PAUSE_SECONDS = 0.001
LONGEST_PAUSE_SECONDS = 0.25


class Letterbox:
    """One exchange. All ranks make theirs with the same `number`, which counts up in a start. Letters are JSON."""

    def __init__(self, coordinator: StoreCoordinator, number: int) -> None:
        self._coordinator = coordinator
        self._store = coordinator.store  # The coordinator takes another after an error.
        self._topic = f"letters/{number}"
        self._last_topic = f"letters/{number - 1}"
        self._own_letter: Any = None
        self.is_waiting = False  # for other ranks

    def send(self, letter: Any) -> None:
        self._own_letter = letter
        if self._coordinator.rank > 0:
            self._store.append(f"{self._topic}/lines", json.dumps([self._coordinator.rank, letter]) + "\n")
            self._store.add(f"{self._topic}/count", 1)

    def collect(self) -> list[Any]:
        """On the first rank, wait for all letters, and return them in rank order."""
        others = self._coordinator.size - 1
        if not others:
            return [self._own_letter]
        self._wait_until(lambda: self._store.add(f"{self._topic}/count", 0) == others)
        letters = dict(map(json.loads, self._store.get(f"{self._topic}/lines").splitlines()))
        # All have read the last answer by now.
        for key in (f"{self._topic}/lines", f"{self._topic}/count", f"{self._last_topic}/answer"):
            self._store.delete_key(key)
        return [self._own_letter, *(letters[rank] for rank in sorted(letters))]

    def answer(self, answer: Any) -> None:
        """On the first rank, give all ranks the answer."""
        if self._coordinator.size > 1:
            self._store.set(f"{self._topic}/answer", json.dumps(answer))

    def wait_for_answer(self) -> Any:
        self._wait_until(lambda: self._store.check([f"{self._topic}/answer"]))
        return json.loads(self._store.get(f"{self._topic}/answer"))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for as long as any rank sends heartbeats."""
        self.is_waiting = True
        pause = FIRST_PAUSE_SECONDS
        heartbeats = None
        deadline = 0.0
        while not condition():
            if time.monotonic() > deadline:
                latest = self._coordinator.heartbeat_count()
                if latest == heartbeats:
                    raise Crash(f"A rank has made no progress for {self._coordinator.timeout:.0f} s with a checkpoint.")
                heartbeats = latest
                deadline = time.monotonic() + self._coordinator.peer_timeout
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)
        self.is_waiting = False
