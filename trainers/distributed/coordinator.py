"""The ranks in torchrun's store: who has arrived, who makes progress, and who is asked to stop.

One honest rollout can outlast a collective's timeout, so long waits are here, and last while any rank beats.
"""

import contextlib
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from trainers.config.errors import ConfigError, Crash, brief
from trainers.distributed.store import join

T = TypeVar("T")

REGROUP_SECONDS = 15  # for all ranks to hear of a failure; one that waits in a collective never does


class PeerFailed(Exception):
    """Another rank has failed, and calls this one away from its wait."""


class StoreCoordinator:
    """Of all ranks. `Roster()` is a process on its own."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, timeout: float = math.inf) -> None:
        self.rank, self.size, self.store, self.timeout = rank, size, store, timeout
        self.peer_timeout = 1.1 * timeout + 5  # with others; a rank that hangs is to say so first
        self.is_asked_to_stop = False  # on this rank, or on one that it has heard from
        self._meetings = self._questions = self._rounds = self._own_beats = 0
        self._progress = time.monotonic()  # when this rank last made some
        self._last_beat = self._waited = 0.0
        self._beat_every = min(0.5, timeout / 10)

    @classmethod
    def connect(cls, timeout: float) -> "StoreCoordinator":
        """Find the other workers that torchrun started."""
        # Ranks start at their own pace, so even a short timeout leaves them time to arrive.
        store, rank, size = join(timedelta(seconds=max(timeout, 300)))
        # A platform's torchrun keeps its store when it restarts the workers.
        generation = (store.add("workers", 1) - 1) // size
        return cls(rank, size, dist.PrefixStore(f"trainers/{generation}", store), timeout)

    def mark_progress(self) -> None:
        """Note progress, and tell nobody."""
        self._progress = time.monotonic()

    def heartbeat(self) -> None:
        """Show progress, and pass on a request to stop. Cheap enough to call for every token."""
        self.mark_progress()
        self._own_beats += 1
        if self._exchange_stop():
            self.store.add("beats", 1)

    def heartbeat_count(self) -> int:
        """Return a count that grows while any rank makes progress. Waiting for others is none."""
        return self._own_beats if self.size == 1 else self.store.add("beats", 0)

    def _exchange_stop(self) -> bool:
        """At most every so often. Returns whether it was time to."""
        if self.size == 1 or time.monotonic() - self._last_beat < self._beat_every:
            return False
        self._last_beat = time.monotonic()
        if self.store.add("stop", int(self.is_asked_to_stop)):
            self.is_asked_to_stop = True
        return True

    def exchange_notes(self, topic: str, note: str) -> dict[int, str]:
        """The notes of all ranks that come here at about the same time. For when some cannot be waited for."""
        if self.size == 1:
            return {0: note}
        self.store.set(f"{topic}/{self.rank}", note)
        time.sleep(1.5)
        keys = {rank: f"{topic}/{rank}" for rank in range(self.size)}
        return {rank: self.store.get(key).decode() for rank, key in keys.items() if self.store.check([key])}

    def seconds_since_progress(self) -> float:
        """Seconds since this rank last made progress, or waited for others."""
        return time.monotonic() - self._progress

    def new_shared_counter(self) -> Callable[[], int]:
        """A new counter from 0 that all ranks draw on, each number once. They must all wait before the next."""
        if self.size == 1:
            return itertools.count().__next__
        self._rounds += 1
        if self.rank == 0:
            self.store.delete_key(f"claims/{self._rounds - 1}")
        return lambda: self.store.add(f"claims/{self._rounds}", 1) - 1

    def pop_wait_seconds(self) -> float:
        """The seconds spent in `wait` since the last call."""
        seconds, self._waited = self._waited, 0.0
        return seconds

    @contextlib.contextmanager
    def busy(self, has_timeout: bool = False) -> Iterator[None]:
        """For work that cannot beat, as in a library. It counts as progress while the process computes or writes.

        Waiting counts too, if it `has_timeout` of its own.
        """
        is_over = threading.Event()

        def keep_beating() -> None:
            before = None
            while not is_over.wait(self._beat_every):
                if has_timeout or before != (before := _activity()):
                    self.heartbeat()

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def barrier(self) -> None:
        """A barrier."""
        if self.size > 1:
            self._meetings += 1
            self.store.add("arrivals", 1)
            start = time.monotonic()
            self._until(lambda: self.store.add("arrivals", 0) >= self._meetings * self.size)
            self._waited += time.monotonic() - start

    def run_on_main_process(self, question: Callable[[], T]) -> T:
        """The first rank's answer, which must be JSON, or the mistake that it finds, on every rank."""
        if self.size == 1:
            return question()
        self._questions += 1
        key = f"answer/{self._questions}"
        if self.rank == 0:
            try:
                self.store.set(key, json.dumps([question(), None]))
            except ConfigError as error:
                self.store.set(key, json.dumps([None, str(error)]))
        self._until(lambda: self.store.check([key]))
        answer, mistake = json.loads(self.store.get(key))
        if mistake:
            raise ConfigError(mistake)
        return answer

    def raise_if_any(self, mistake: str | None) -> None:
        """A barrier, after which all ranks raise a mistake that one has found."""
        if self.size > 1:
            if mistake:
                self.store.compare_set("mistake", "", mistake)
            self.barrier()
            if self.store.check(["mistake"]):
                mistake = self.store.get("mistake").decode()
                with contextlib.suppress(dist.DistError):  # the store ends with the first rank
                    self.barrier()
        if mistake:
            raise ConfigError(mistake)

    def rendezvous_after_error(self, step: int, error: Exception) -> bool:
        """Call all ranks together after an error. Returns whether all have come, from the same step."""
        if self.size == 1:
            return True
        self.is_asked_to_stop = True  # A rank that is sampling then comes to a wait.
        self.store.compare_set("failure", "", brief(error))
        self.store.add("stop", 1)
        self.store.set(f"regrouped/{self.rank}", str(step))
        keys = [f"regrouped/{rank}" for rank in range(self.size)]
        beats, since = None, time.monotonic()
        while not self.store.check(keys):
            if (latest := self.heartbeat_count()) != beats:  # A rank that is still at work will come.
                beats, since = latest, time.monotonic()
            elif time.monotonic() - since > min(REGROUP_SECONDS, self.timeout / 2):
                return False
            self.mark_progress()
            time.sleep(0.02)
        steps = set(self.store.multi_get(keys))
        # The ranks have left their waits at different counts, so all count anew.
        self.store = dist.PrefixStore("regrouped", self.store)
        self._meetings = self._questions = 0
        return len(steps) == 1

    def _until(self, has_happened: Callable[[], bool]) -> None:
        beats, since, pause = None, time.monotonic(), 0.0002
        while not has_happened():
            if (latest := self.heartbeat_count()) != beats:
                beats, since = latest, time.monotonic()
            elif time.monotonic() - since > self.peer_timeout:
                raise self._hang()
            self.mark_progress()
            self._exchange_stop()
            if self.is_asked_to_stop and self.store.check(["failure"]):
                raise PeerFailed(self.store.get("failure").decode())
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)

    def _hang(self) -> Crash:
        """For a rank that is too far gone to tell of it. All others give up at about this time."""
        silent = ", ".join(map(str, sorted(set(range(self.size)) - self.exchange_notes("waiting", "").keys())))
        return Crash(
            f"Rank {silent} has made no progress for {self.timeout:.0f} s. If it is slow and not hung, raise "
            "hw.timeout_minutes. Its stack is at the end of its file in logs/, unless it is frozen."
        )


def _activity() -> tuple[object, ...]:
    own, clock = psutil.Process(), time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    found: list[object] = [time.clock_gettime(clock)]
    with contextlib.suppress(psutil.Error, AttributeError):
        found += [own.io_counters().write_chars, *(child.cpu_times() for child in own.children())]
    return tuple(found)
