"""Coordinates the ranks through torchrun's store: barriers, heartbeats, requests to stop and errors.

One honest rollout can outlast a collective's timeout. So long waits are for a key of the store instead, and go on for
as long as any rank sends heartbeats. The store wakes a rank that waits. Meanwhile that rank only reads the heartbeats
and the requests to stop, as often as one that works.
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
from trainers.distributed.links import HostLinks
from trainers.distributed.store import LONGEST_WAIT, KeyWait, join

T = TypeVar("T")

STARTUP_SECONDS = 300  # Ranks start at their own pace, so even a short timeout leaves them this long to connect.
RENDEZVOUS_SECONDS = 15  # For all ranks to hear of an error. One that waits in a collective never does.
NOTE_SECONDS = 1.5  # For the other ranks to leave their notes.
RENDEZVOUS_POLL_SECONDS = 0.02


class PeerFailed(Exception):
    """Another rank has failed while this one was waiting for it."""


class StoreCoordinator:
    """One rank's handle on all the ranks of a run. `StoreCoordinator()` is a process on its own."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, timeout: float = math.inf) -> None:
        self.rank = rank
        self.size = size
        self.store = store
        self.timeout = timeout
        self.peer_timeout = 1.1 * timeout + 5  # It is longer, so that a rank that hangs reports that itself.
        self.is_asked_to_stop = False  # On this rank, or on one that it has heard from.

        # All ranks make the same calls in the same order, so these counts agree, and can name keys of the store.
        self._barrier_count = 0
        self._answer_count = 0
        self._counter_count = 0
        self._spent_keys: list[str] = []  # No rank reads these once it has come to the next barrier.

        self._links: HostLinks | None = None
        self._idle_client: Any = None  # A wait blocks its client of the store, so it has one that no other thread uses.

        self._heartbeat_interval = min(0.5, timeout / 10)
        self._local_heartbeats = 0
        self._last_progress = time.monotonic()
        self._last_heartbeat = 0.0
        self._last_exchange = 0.0
        self._is_waiting = False  # for other ranks
        self._wait_seconds = 0.0

    @classmethod
    def connect(cls, timeout: float) -> "StoreCoordinator":
        """Connect to the store of the workers that torchrun has started."""
        store, rank, size = join(timedelta(seconds=max(timeout, STARTUP_SECONDS)))
        # A platform's torchrun keeps its store when it restarts the workers.
        generation = (store.add("workers", 1) - 1) // size
        return cls(rank, size, dist.PrefixStore(f"trainers/{generation}", store), timeout)

    @property
    def links(self) -> HostLinks:
        """The direct connections to the other ranks. All ranks must first ask for them at the same point."""
        if self._links is None:
            timeout = timedelta(seconds=min(self.peer_timeout, LONGEST_WAIT.total_seconds()))
            self._links = HostLinks(dist.PrefixStore("links", self.store), self.rank, self.size, timeout)
        return self._links

    def mark_progress(self) -> None:
        """Reset this rank's watchdog, without telling the other ranks."""
        self._last_progress = time.monotonic()

    def seconds_since_progress(self) -> float:
        """Return how long ago this rank last made progress, or waited for others."""
        return time.monotonic() - self._last_progress

    def heartbeat(self) -> None:
        """Show progress to all ranks, and pass on a request to stop. It is cheap enough to call for every token."""
        self.mark_progress()
        self._local_heartbeats += 1
        self._exchange_stop()
        if self.size > 1 and time.monotonic() - self._last_heartbeat >= self._heartbeat_interval:
            self._last_heartbeat = time.monotonic()
            self.store.add("heartbeats", 1)

    def heartbeat_count(self) -> int:
        """Return a count that grows while any rank makes progress. Waiting for others does not count."""
        if self.size == 1:
            return self._local_heartbeats
        return self.store.add("heartbeats", 0)

    @contextlib.contextmanager
    def busy(self, has_timeout: bool = False) -> Iterator[None]:
        """Send heartbeats for work that cannot, as in a library, for as long as the process computes or writes.

        If the work `has_timeout` of its own, its waiting counts as progress too.
        """
        is_over = threading.Event()

        def send_heartbeats() -> None:
            last_activity = None
            while not is_over.wait(self._heartbeat_interval):
                if has_timeout:
                    self.heartbeat()
                    continue
                activity = _process_activity()
                if activity != last_activity and not self._is_waiting:  # A wait uses the processor too.
                    self.heartbeat()
                last_activity = activity

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def barrier(self) -> None:
        """Wait until all ranks have arrived, however long that takes while any of them makes progress."""
        if self.size == 1:
            return
        self._barrier_count += 1
        key = f"released/{self._barrier_count}"
        spent_keys = self._spent_keys
        self._spent_keys = [key]
        start = time.monotonic()
        if self.store.add("arrivals", 1) < self._barrier_count * self.size:
            self._wait_for(key)
        else:
            for spent_key in spent_keys:
                self.store.delete_key(spent_key)
            self.store.set(key, "")  # This comes last, since the store may end with rank 0.
        self._wait_seconds += time.monotonic() - start

    def pop_wait_seconds(self) -> float:
        """Return the seconds spent in `barrier` since the last call."""
        seconds = self._wait_seconds
        self._wait_seconds = 0.0
        return seconds

    def run_on_main_process(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on every rank, or raise its ConfigError there.

        The result travels as JSON.
        """
        if self.size == 1:
            return function()
        self._answer_count += 1
        key = f"answer/{self._answer_count}"
        if self.rank == 0:
            try:
                self.store.set(key, json.dumps([function(), None]))
            except ConfigError as error:
                self.store.set(key, json.dumps([None, str(error)]))
        else:
            self._wait_for(key)
        self._spent_keys.append(key)
        result, message = json.loads(self.store.get(key))
        if message:
            raise ConfigError(message)
        return result

    def first_of(self, message: str | None) -> str | None:
        """Wait for all ranks, and return on each of them the first message that any has passed."""
        if self.size == 1:
            return message
        key = f"message/{self._barrier_count}"
        if message:
            self.store.compare_set(key, "", message)
        self.barrier()
        if not self.store.check([key]):
            return None
        self._spent_keys.append(key)
        return self.store.get(key).decode()

    def raise_if_any(self, message: str | None) -> None:
        """Wait for all ranks. If any of them passes a message, all raise the first one as a ConfigError."""
        message = self.first_of(message)
        if message:
            with contextlib.suppress(dist.DistError):  # The store ends with rank 0.
                self.barrier()
            raise ConfigError(message)

    def count_off(self, team: str) -> tuple[int, int]:
        """Wait for all ranks. Return this one's index among those that name the same team, and their number."""
        if self.size == 1:
            return 0, 1
        key = f"team/{self._barrier_count}/{team}"
        index = self.store.add(key, 1) - 1
        self.barrier()
        count = self.store.add(key, 0)
        self.barrier()
        if index == 0:
            self.store.delete_key(key)
        return index, count

    def new_shared_counter(self) -> Callable[[], int]:
        """Return a function that counts up from 0, and gives each number to one rank only.

        All ranks must pass a barrier before they make the next counter.
        """
        if self.size == 1:
            return itertools.count().__next__
        self._counter_count += 1
        if self.rank == 0:
            self.store.delete_key(f"counter/{self._counter_count - 1}")
        return lambda: self.store.add(f"counter/{self._counter_count}", 1) - 1

    def exchange_notes(self, topic: str, note: str) -> dict[int, str]:
        """Return the notes of the ranks that call this at about the same time. It does not wait for the others."""
        if self.size == 1:
            return {0: note}
        self.store.set(f"{topic}/{self.rank}", note)
        time.sleep(NOTE_SECONDS)
        notes = {}
        for rank in range(self.size):
            key = f"{topic}/{rank}"
            if self.store.check([key]):
                notes[rank] = self.store.get(key).decode()
        return notes

    def rendezvous_after_error(self, position: str, error: Exception) -> bool:
        """Call all ranks out of their waits. Return whether all have come, and from the same position in the run."""
        if self.size == 1:
            return True
        self.is_asked_to_stop = True  # A rank that is sampling then comes to a wait.
        self.store.compare_set("failure", "", brief(error))
        self.store.add("stop", 1)
        self.store.set(f"rendezvous/{self.rank}", position)

        keys = [f"rendezvous/{rank}" for rank in range(self.size)]
        stall = _StallTimer(self.heartbeat_count)  # A rank that is still at work will come.
        while not self.store.check(keys):
            if stall.seconds() > min(RENDEZVOUS_SECONDS, self.timeout / 2):
                return False
            self.mark_progress()
            time.sleep(RENDEZVOUS_POLL_SECONDS)
        positions = set(self.store.multi_get(keys))

        # The ranks have left their waits at different counts, so all count anew.
        self.store = dist.PrefixStore("after_error", self.store)
        self._barrier_count = 0
        self._answer_count = 0
        self._spent_keys = []
        self._idle_client = None
        return len(positions) == 1

    def _exchange_stop(self) -> None:
        """Publish this rank's request to stop and read the others', once in an interval."""
        if self.size == 1 or time.monotonic() - self._last_exchange < self._heartbeat_interval:
            return
        self._last_exchange = time.monotonic()
        if self.store.add("stop", int(self.is_asked_to_stop)):
            self.is_asked_to_stop = True

    def _wait_for(self, key: str) -> None:
        client = self._idle_client or self.store.clone()
        self._idle_client = None  # A wait that is given up keeps its client.
        wait = KeyWait(client, key)
        stall = _StallTimer(self.heartbeat_count)
        self._attend_to_others(key)
        self._is_waiting = True
        try:
            while not wait.is_over(within_seconds=self._heartbeat_interval):
                if stall.seconds() > self.peer_timeout:
                    raise self._hang_error()
                self._attend_to_others(key)
        finally:
            self._is_waiting = False
        self.mark_progress()
        self._idle_client = client

    def _attend_to_others(self, awaited_key: str) -> None:
        """Pass on requests to stop, and raise PeerFailed if a failure is why the key is missing."""
        self.mark_progress()
        self._exchange_stop()
        if self.is_asked_to_stop and self.store.check(["failure"]) and not self.store.check([awaited_key]):
            raise PeerFailed(self.store.get("failure").decode())

    def _hang_error(self) -> Crash:
        """Name the ranks whose own watchdogs have not spoken. All the others give up at about this time."""
        waiting = self.exchange_notes("waiting", "")
        silent = ", ".join(str(rank) for rank in range(self.size) if rank not in waiting)
        return Crash(
            f"Rank {silent} has made no progress for {self.timeout:.0f} s. If it is slow and not hung, raise "
            "hw.timeout_minutes. Its stack is at the end of its file in logs/, unless it is frozen."
        )


class _StallTimer:
    """Measures for how long a count has stood still."""

    def __init__(self, read_count: Callable[[], int]) -> None:
        self._read_count = read_count
        self._count: int | None = None
        self._changed_at = time.monotonic()

    def seconds(self) -> float:
        count = self._read_count()
        if count != self._count:
            self._count = count
            self._changed_at = time.monotonic()
            return 0.0
        return time.monotonic() - self._changed_at


def _process_activity() -> list[object]:
    """Return counters that change while the main thread computes, the process writes or its children compute."""
    main_thread_clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    counters: list[object] = [time.clock_gettime(main_thread_clock)]
    process = psutil.Process()
    with contextlib.suppress(psutil.Error, AttributeError):
        counters.append(process.io_counters().write_chars)
        counters.extend(child.cpu_times() for child in process.children())
    return counters
