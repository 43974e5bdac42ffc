"""The ranks that share a batch, and all that they say to each other."""

import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainers.config.errors import RunError
from trainers.config.schema import HardwareConfig

T = TypeVar("T")


class Peers:
    """A data-parallel group. `Peers()` is a process on its own."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, timeout: float = 0.0) -> None:
        self.rank, self.size = rank, size
        self._store, self._timeout = store, timeout
        self._meetings = 0
        self._last_beat = 0.0
        self._beat_every = min(1.0, timeout / 10)

    @classmethod
    def join(cls, hw: HardwareConfig) -> "Peers":
        """Meet the other workers that torchrun started."""
        timeout = timedelta(minutes=hw.timeout_minutes)
        # Ranks start at their own pace, so even a short timeout leaves them time to arrive.
        store, rank, size = next(dist.rendezvous("env://", timeout=max(timeout, timedelta(minutes=5))))
        group_store = dist.PrefixStore("group", store)
        dist.init_process_group(hw.backend, store=group_store, rank=rank, world_size=size, timeout=timeout)
        return cls(rank, size, dist.PrefixStore("peers", store), timeout.total_seconds())

    def leave(self) -> None:
        self.wait()
        dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def beat(self) -> None:
        """Show progress to ranks that wait. Cheap enough to call for every token."""
        if self.size > 1 and time.monotonic() - self._last_beat > self._beat_every:
            self._last_beat = time.monotonic()
            self._store.add("beats", 1)

    def wait(self) -> None:
        """A barrier that lasts as long as some rank makes progress, which a collective's timeout would not."""
        if self.size == 1:
            return
        self._meetings += 1
        self._store.add("arrivals", 1)
        beats, since, pause = None, time.monotonic(), 0.001
        while self._store.add("arrivals", 0) < self._meetings * self.size:
            if (latest := self._store.add("beats", 0)) != beats:
                beats, since = latest, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise RunError(
                    f"Rank {self.rank} waited {self._timeout:.0f} s for ranks that showed no progress. "
                    "If they are slow and not hung, raise hw.timeout_minutes."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.05)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sums over ranks, by key. A rank that had no work may lack keys."""
        totals: dict[str, float] = {}
        for part in self.gather(values):
            for key, value in part.items():
                totals[key] = totals.get(key, 0.0) + value
        return totals

    def sum_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(dense := tensor.detach().contiguous(), 0)
                tensor.detach().copy_(dense)
