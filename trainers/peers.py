"""The ranks that share a batch, and all that they say to each other.

It keeps to what HCCL has: sums of float32, `all_gather` and `broadcast`.
"""

import contextlib
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from trainers.config.errors import ConfigError, Crash
from trainers.config.schema import HardwareConfig
from trainers.devices import Device

T = TypeVar("T")


class Stop(Exception):
    """Raised on all ranks at once, when one has been asked to stop."""


class Peers:
    """A data-parallel group. `Peers()` is a process on its own."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, timeout: float = math.inf) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.is_asked_to_stop = False  # on this rank, or on one that it has heard from
        self._store = store
        self._patience = 1.1 * timeout + 5  # with others; a rank that hangs is to say so first
        self._meetings = self._questions = self._rounds = 0
        self._progress = time.monotonic()  # when this rank last made some
        self._last_beat = self._waited = 0.0
        self._beat_every = min(0.5, timeout / 10)

    @classmethod
    def connect(cls, hw: HardwareConfig) -> "Peers":
        """Find the other workers that torchrun started. Until `meet`, ranks can wait and tell, but not compute."""
        timeout = hw.timeout_minutes * 60
        # Ranks start at their own pace, so even a short timeout leaves them time to arrive.
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(timeout, 300))))
        # A platform's torchrun keeps its store when it restarts the workers.
        generation = (store.add("workers", 1) - 1) // size
        return cls(rank, size, dist.PrefixStore(f"trainers/{generation}", store), timeout)

    def meet(self, backend: str | None, device: Device) -> None:
        """Once every rank has its files, so that no download counts against a collective's timeout."""
        self.wait()
        if self._store is not None and not dist.is_initialized():
            timeout = timedelta(seconds=device.group_timeout(self._patience))
            # The groups that DeepSpeed and the mesh make take these, and not the world's.
            vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
            store = dist.PrefixStore("group", self._store)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)

    def leave(self) -> None:
        self.wait()
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def world(self) -> "Peers":
        """All ranks, where several of them share each sample."""
        return self

    def data_parallel(self, tp: int, pp: int) -> "Peers":
        """The ranks with the same part of the model. A tensor's ranks are neighbours, and stages farthest apart."""
        if tp * pp == 1:
            return self
        stage = self.size // pp
        start = self.rank // stage * stage
        return _Part(self, range(start + self.rank % tp, start + stage, tp))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_launched(self) -> bool:
        return self.world._store is not None

    def beat(self) -> None:
        """Show progress, and pass on a request to stop. Cheap enough to call for every token."""
        self._progress = time.monotonic()
        if self._exchange_stop():
            self._store.add("beats", 1)

    def _exchange_stop(self) -> bool:
        """At most every so often. Returns whether it was time to."""
        if self.size == 1 or time.monotonic() - self._last_beat < self._beat_every:
            return False
        self._last_beat = time.monotonic()
        if self._store.add("stop", int(self.is_asked_to_stop)):
            self.is_asked_to_stop = True
        return True

    def compare(self, topic: str, note: str) -> dict[int, str]:
        """The notes of all ranks that come here at about the same time. For when some cannot be waited for."""
        if self.size == 1:
            return {0: note}
        self._store.set(f"{topic}/{self.rank}", note)
        time.sleep(1.5)
        keys = {rank: f"{topic}/{rank}" for rank in range(self.size)}
        return {rank: self._store.get(key).decode() for rank, key in keys.items() if self._store.check([key])}

    def silence(self) -> float:
        """Seconds since this rank last made progress, or waited for others."""
        return time.monotonic() - self._progress

    def stop_if_asked(self) -> None:
        self.wait()
        if any(self.gather(self.is_asked_to_stop)):
            self.is_asked_to_stop = True  # its own signal may still be on the way
            raise Stop

    def claims(self) -> Callable[[], int]:
        """A new counter from 0 that all ranks draw on, each number once. They must all wait before the next."""
        if self.size == 1:
            return itertools.count().__next__
        self._rounds += 1
        if self.is_first:
            self._store.delete_key(f"claims/{self._rounds - 1}")
        return lambda: self._store.add(f"claims/{self._rounds}", 1) - 1

    def take_waited(self) -> float:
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
                    self.beat()

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def wait(self) -> None:
        """A barrier that lasts as long as some rank makes progress, which a collective's timeout would not."""
        if self.size > 1:
            self._meetings += 1
            self._store.add("arrivals", 1)
            start = time.monotonic()
            self._until(lambda: self._store.add("arrivals", 0) >= self._meetings * self.size)
            self._waited += time.monotonic() - start

    def ask_first(self, question: Callable[[], T]) -> T:
        """The first rank's answer, which must be JSON, or the mistake that it finds, on every rank."""
        if self.size == 1:
            return question()
        self._questions += 1
        key = f"answer/{self._questions}"
        if self.is_first:
            try:
                self._store.set(key, json.dumps([question(), None]))
            except ConfigError as error:
                self._store.set(key, json.dumps([None, str(error)]))
        self._until(lambda: self._store.check([key]))
        answer, mistake = json.loads(self._store.get(key))
        if mistake:
            raise ConfigError(mistake)
        return answer

    def _until(self, has_happened: Callable[[], bool]) -> None:
        beats, since, pause = None, time.monotonic(), 0.0002
        while not has_happened():
            if (latest := self._store.add("beats", 0)) != beats:
                beats, since = latest, time.monotonic()
            elif time.monotonic() - since > self._patience:
                raise self._hang()
            self._progress = time.monotonic()
            self._exchange_stop()
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)

    def _hang(self) -> Crash:
        """For a rank that is too far gone to tell of it. All others give up at about this time."""
        silent = ", ".join(map(str, sorted(set(range(self.size)) - self.compare("waiting", "").keys())))
        return Crash(
            f"Rank {silent} has made no progress for {self.timeout:.0f} s. If it is slow and not hung, raise "
            "hw.timeout_minutes. Its stack is at the end of its file in logs/, unless it is frozen."
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        self._progress = time.monotonic()
        return values

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sums over ranks, by key. A rank that had no work may lack keys."""
        totals: dict[str, float] = {}
        for part in self.gather(values):
            for key, value in part.items():
                totals[key] = totals.get(key, 0.0) + value
        return totals

    def sum_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        for wait in [self.begin_sum(tensor) for tensor in tensors]:
            wait()

    def begin_sum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """In place. Returns what waits for it."""
        work = dist.all_reduce(tensor, async_op=True) if self.size > 1 else None
        return lambda: work and work.wait()

    def copy_from(self, source: int, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense.view(-1).view(torch.uint8), source)  # as bytes, since HCCL lacks some types
                tensor.detach().copy_(dense)

    def tensors_of(self, source: int, tensors: dict[str, torch.Tensor], place: torch.device) -> dict[str, torch.Tensor]:
        """One rank's, on every rank, whatever the others pass."""
        forms = self.gather({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})[source]
        copies = {
            name: tensors[name].to(place) if self.rank == source else torch.empty(shape, dtype=dtype, device=place)
            for name, (shape, dtype) in forms.items()
        }
        self.copy_from(source, copies.values())
        return copies


def _activity() -> tuple[object, ...]:
    own, clock = psutil.Process(), time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    found: list[object] = [time.clock_gettime(clock)]
    with contextlib.suppress(psutil.Error, AttributeError):
        found += [own.io_counters().write_chars, *(child.cpu_times() for child in own.children())]
    return tuple(found)


class _Part(Peers):
    """All parts make the same calls at the same time, so the world can carry them. Tensors go by the mesh."""

    def __init__(self, world: Peers, members: range) -> None:
        super().__init__(members.index(world.rank), len(members))
        self._world, self._members = world, members
        for name in ("meet", "beat", "busy", "wait", "ask_first", "stop_if_asked", "take_waited"):
            setattr(self, name, getattr(world, name))

    @property
    def world(self) -> Peers:
        return self._world

    @property
    def is_first(self) -> bool:
        return self._world.is_first

    def gather(self, value: T) -> list[T]:
        values = self._world.gather(value)
        return [values[member] for member in self._members]
