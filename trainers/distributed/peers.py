"""The ranks that share a batch, and their collectives.

It keeps to what HCCL has: sums of float32, `all_gather` and `broadcast`.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from trainers.devices import Device
from trainers.distributed.coordinator import StoreCoordinator

T = TypeVar("T")


class Stop(Exception):
    """Raised on all ranks at once, when one has been asked to stop."""


class Peers:
    """A data-parallel group: by default all ranks. `Peers()` is a process on its own.

    Where there are several groups, all make the same calls at the same time, and only `world` sends tensors.
    """

    def __init__(self, coordinator: StoreCoordinator | None = None, members: range | None = None) -> None:
        self.coordinator = coordinator = coordinator or StoreCoordinator()
        self._members = members or range(coordinator.size)
        self.rank, self.size = self._members.index(coordinator.rank), len(self._members)
        self.is_main_process = coordinator.rank == 0  # of all ranks
        self.world: Peers = Peers(coordinator) if members else self
        self.heartbeat, self.busy, self.barrier, self.run_on_main_process = (
            coordinator.heartbeat,
            coordinator.busy,
            coordinator.barrier,
            coordinator.run_on_main_process,
        )

    def init_process_group(self, backend: str | None, device: Device) -> None:
        """Allow collectives. Call it once all ranks have their files, so no download counts against a timeout."""
        self.barrier()
        if self.coordinator.store is not None and not dist.is_initialized():
            timeout = timedelta(seconds=device.group_timeout(self.coordinator.peer_timeout))
            # The groups that DeepSpeed and the mesh make take these, and not the world's.
            vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
            store, world = dist.PrefixStore("group", self.coordinator.store), self.world
            dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)

    def destroy_process_group(self) -> None:
        self.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()

    def data_parallel(self, tp: int, pp: int) -> "Peers":
        """The ranks with the same part of the model. A tensor's ranks are neighbours, and stages farthest apart."""
        if tp * pp == 1:
            return self
        stage = self.size // pp
        start = self.rank // stage * stage
        return Peers(self.coordinator, range(start + self.rank % tp, start + stage, tp))

    def stop_if_asked(self) -> None:
        self.barrier()
        if any(self.world.all_gather_object(self.coordinator.is_asked_to_stop)):
            self.coordinator.is_asked_to_stop = True  # its own signal may still be on the way
            raise Stop

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        values = [value] * self.world.size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        self.coordinator.mark_progress()
        return [values[member] for member in self._members]

    def all_reduce_dict(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sums over ranks, by key. A rank that had no work may lack keys."""
        totals: dict[str, float] = {}
        for part in self.all_gather_object(values):
            for key, value in part.items():
                totals[key] = totals.get(key, 0.0) + value
        return totals

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        for wait in [self.all_reduce_async(tensor) for tensor in tensors]:
            wait()

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        """In place. Returns what waits for it."""
        assert self.world is self or self.size == 1, "only the world sends tensors"
        work = dist.all_reduce(tensor, async_op=True) if self.size > 1 else None
        return lambda: work and work.wait()

    def broadcast(self, source: int, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            assert self.world is self, "only the world sends tensors"
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense.view(-1).view(torch.uint8), source)  # as bytes, since HCCL lacks some types
                tensor.detach().copy_(dense)

    def broadcast_tensor_dict(
        self, source: int, tensors: dict[str, torch.Tensor], place: torch.device
    ) -> dict[str, torch.Tensor]:
        """One rank's, on every rank, whatever the others pass."""
        forms = self.all_gather_object({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})[source]
        copies = {
            name: tensors[name].to(place) if self.rank == source else torch.empty(shape, dtype=dtype, device=place)
            for name, (shape, dtype) in forms.items()
        }
        self.broadcast(source, copies.values())
        return copies
