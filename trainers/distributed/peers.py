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
from trainers.planning.parallel_layout import ParallelLayout

T = TypeVar("T")


class Stop(Exception):
    """Raised on all ranks at once, when one has been asked to stop."""


class Peers:
    """A data-parallel group, by default of all ranks. `Peers()` is a process on its own.

    `rank` and `size` are those within the group, and `world` is the group of all ranks. Where there are several groups,
    all make the same calls at the same time, and only `world` sends tensors.
    """

    def __init__(self, coordinator: StoreCoordinator | None = None, members: range | None = None) -> None:
        self.coordinator = coordinator or StoreCoordinator()
        self._members = members or range(self.coordinator.size)
        self.rank = self._members.index(self.coordinator.rank)
        self.size = len(self._members)
        self.is_main_process = self.coordinator.rank == 0
        self.world: Peers = Peers(self.coordinator) if members else self

        # These always span all ranks.
        self.heartbeat = self.coordinator.heartbeat
        self.busy = self.coordinator.busy
        self.barrier = self.coordinator.barrier
        self.run_on_main_process = self.coordinator.run_on_main_process

    def init_process_group(self, backend: str | None, device: Device) -> None:
        """Allow collectives. Call it once all ranks have their files, so that no download counts against a timeout."""
        self.barrier()
        if self.coordinator.store is None or dist.is_initialized():
            return
        timeout = timedelta(seconds=device.group_timeout(self.coordinator.peer_timeout))
        # The groups that DeepSpeed and the mesh make take these defaults, and not the world's timeout.
        vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
        store = dist.PrefixStore("group", self.coordinator.store)
        dist.init_process_group(backend, store=store, rank=self.world.rank, world_size=self.world.size, timeout=timeout)

    def destroy_process_group(self) -> None:
        self.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()

    def data_parallel(self, tp: int, pp: int) -> "Peers":
        """Return the ranks that have the same part of the model as this one."""
        if tp * pp == 1:
            return self
        layout = ParallelLayout.of(self.size, tp=tp, pp=pp)
        return Peers(self.coordinator, layout.group("dp", self.rank))

    def stop_if_asked(self) -> None:
        """Wait for all ranks, and raise Stop on all of them if any has been asked to stop."""
        self.barrier()
        if any(self.world.all_gather_object(self.coordinator.is_asked_to_stop)):
            self.coordinator.is_asked_to_stop = True  # This rank's own signal may still be on the way.
            raise Stop

    def all_gather_object(self, value: T) -> list[T]:
        """Return the value of each rank of the group, in rank order."""
        values = [value] * self.world.size
        if self.world.size > 1:
            dist.all_gather_object(values, value)
        self.coordinator.mark_progress()
        return [values[member] for member in self._members]

    def all_reduce_dict(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the sum of each key over the group. A rank that had no work may lack keys."""
        totals: dict[str, float] = {}
        for rank_values in self.all_gather_object(values):
            for key, value in rank_values.items():
                totals[key] = totals.get(key, 0.0) + value
        return totals

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        """Sum each tensor over the ranks, in place."""
        waits = [self.all_reduce_async(tensor) for tensor in tensors]
        for wait in waits:
            wait()

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Start to sum the tensor over the ranks, in place. Return a function that waits for the sum."""
        if self.size == 1:
            return lambda: None
        assert self.world is self, "only the world sends tensors"
        work = dist.all_reduce(tensor, async_op=True)
        assert work is not None
        return lambda: work.wait()  # The watchdog knows a rank that waits for others by this line in its stack.

    def broadcast(self, source: int, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors with those of the rank `source`."""
        if self.size == 1:
            return
        assert self.world is self, "only the world sends tensors"
        for tensor in tensors:
            contiguous = tensor.detach().contiguous()
            as_bytes = contiguous.view(-1).view(torch.uint8)  # HCCL lacks some dtypes.
            dist.broadcast(as_bytes, source)
            tensor.detach().copy_(contiguous)

    def broadcast_tensor_dict(
        self, source: int, tensors: dict[str, torch.Tensor], device: torch.device
    ) -> dict[str, torch.Tensor]:
        """Return the tensors of the rank `source`, on `device`. What the other ranks pass is ignored."""
        own_metadata = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        metadata = self.all_gather_object(own_metadata)[source]
        if self.rank == source:
            result = {name: tensor.to(device) for name, tensor in tensors.items()}
        else:
            result = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in metadata.items()}
        self.broadcast(source, result.values())
        return result
