"""The ranks that share a batch, and all that they say to each other.

It keeps to what HCCL has: sums of float32, `all_gather` and `broadcast`.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import HardwareConfig
from trainers.devices import Device

T = TypeVar("T")


class Peers:
    """A data-parallel group. `Peers()` is a process on its own."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, timeout: float = 0.0) -> None:
        self.rank, self.size = rank, size
        self._store, self._timeout = store, timeout
        self._meetings = self._questions = 0
        self._last_beat = 0.0
        self._beat_every = min(1.0, timeout / 10)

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
            timeout = timedelta(seconds=device.group_timeout(self._timeout))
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

    def beat(self) -> None:
        """Show progress to ranks that wait. Cheap enough to call for every token."""
        if self.size > 1 and time.monotonic() - self._last_beat > self._beat_every:
            self._last_beat = time.monotonic()
            self._store.add("beats", 1)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Counts as progress for as long as it lasts. For reading and writing files, which show none of their own."""
        is_over = threading.Event()

        def keep_beating() -> None:
            while self.size > 1 and not is_over.wait(self._beat_every):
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
            self._until(lambda: self._store.add("arrivals", 0) >= self._meetings * self.size)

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
        beats, since, pause = None, time.monotonic(), 0.001
        while not has_happened():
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


class _Part(Peers):
    """All parts make the same calls at the same time, so the world can carry them. Tensors go by the mesh."""

    def __init__(self, world: Peers, members: range) -> None:
        super().__init__(members.index(world.rank), len(members))
        self._world, self._members = world, members
        for name in ("meet", "beat", "busy", "wait", "ask_first"):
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
