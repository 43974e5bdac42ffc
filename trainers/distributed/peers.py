"""The ranks that share a batch, and their collectives.

Tensors go over the device's backend, and keep to what HCCL has: sums of float32 and `broadcast`. Numbers and objects go
from host to host. Only `all_gather_object` costs a rank more as ranks are added, so a step has no other use for it
than the scores of a rollout.
"""

import functools
import io
import operator
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from trainers.devices import Device
from trainers.distributed import scalars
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
        self.world.any(False)  # Hosts that cannot reach each other are to fail before a model is loaded.

    def destroy_process_group(self) -> None:
        self.barrier()
        if dist.is_initialized():
            self.world.any(False)  # The store may end with the first rank, which must wait until none needs it.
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
        if self.world.any(self.coordinator.is_asked_to_stop):
            self.coordinator.is_asked_to_stop = True  # This rank's own signal may still be on the way.
            raise Stop

    def all_reduce_dict(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the sum of each key over the group, in float64. A rank that had no work may lack keys."""
        return self._all_reduce_scalars(values, operator.add)

    def all_reduce_max(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the largest value of each key, among the ranks that have it."""
        return self._all_reduce_scalars(values, max)

    def sum(self, value: float) -> float:
        """Return the sum of one number over the group."""
        return self.all_reduce_dict({"": value})[""]

    def any(self, flag: bool) -> bool:
        """Return whether any rank of the group passes True."""
        return self.sum(flag) > 0

    def all_gather_object(self, value: T) -> list[T]:
        """Return the value of each rank of the group, in rank order."""
        if self.size == 1:
            self.coordinator.mark_progress()
            return [value]
        pickles = io.BytesIO(self._all_reduce_bytes(pickle.dumps(value), b"".join))
        return [pickle.load(pickles) for _ in range(self.size)]

    def broadcast_object(self, source: int, value: T) -> T:
        """Return the value of the rank `source`. What the other ranks pass is ignored."""
        if self.size == 1:
            return value
        message = pickle.dumps(value) if self.rank == source else b"-"
        return pickle.loads(self._all_reduce_bytes(message, functools.partial(max, key=len)))

    def exchange_objects(self, outgoing: Mapping[int, T], sources: Collection[int]) -> dict[int, T]:
        """Send each value to its rank alone, and return the one from each of `sources`, which may include this rank.

        A rank must name as its sources exactly those that send to it.
        """
        received = {self.rank: outgoing[self.rank]} if self.rank in sources else {}
        if self.size > 1:
            members = self._members
            messages = {members[rank]: pickle.dumps(value) for rank, value in outgoing.items() if rank != self.rank}
            senders = [members[rank] for rank in sources if rank != self.rank]
            for sender, message in self.coordinator.links.exchange(messages, senders).items():
                received[members.index(sender)] = pickle.loads(message)
        self.coordinator.mark_progress()
        return received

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
        metadata = self.broadcast_object(source, own_metadata)
        if self.rank == source:
            result = {name: tensor.to(device) for name, tensor in tensors.items()}
        else:
            result = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in metadata.items()}
        self.broadcast(source, result.values())
        return result

    def _all_reduce_scalars(self, values: Mapping[str, float], combine: scalars.Combine) -> dict[str, float]:
        merge = functools.partial(scalars.merge, combine)
        return scalars.decode(self._all_reduce_bytes(scalars.encode(values), merge))

    def _all_reduce_bytes(self, message: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        if self.size > 1:
            message = self.coordinator.links.all_reduce(self._members, message, merge)
        self.coordinator.mark_progress()
        return message
