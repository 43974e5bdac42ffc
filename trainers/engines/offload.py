"""rollout.offload: tensors that are idle during a rollout wait in the host's memory."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from trainers.devices import Device

# A power of two, since torch rounds each pinned allocation up to one. A buffer for each storage could waste half.
CHUNK_BYTES = 2**26


class HostBuffers:
    """Pinned memory that is kept from one rollout to the next, since pinning it takes longer than a copy."""

    def __init__(self, device: Device, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._device = device
        self._chunk_bytes = chunk_bytes
        self._chunks: list[Tensor] = []

    @contextlib.contextmanager
    def offload(self, tensors: Iterable[Tensor], keep: Iterable[Tensor]) -> Iterator[None]:
        """Free the tensors' memory for the time being, except where they share it with one in `keep`.

        Their storage is moved, so every view of it stays valid. That serves all engines and optimizers alike, where
        DeepSpeed's own `offload_states` wants its FusedAdam.
        """
        storages = _movable_storages(list(tensors), keep, self._device)
        if not storages:
            yield
            return
        sizes = [storage.nbytes() for storage in storages]
        for on_device, on_host in self._spans(storages):
            on_host.copy_(on_device, non_blocking=True)
        self._device.synchronize()  # Memory that another stream has allocated could be reused as soon as it is freed.
        for storage in storages:
            storage.resize_(0)
        try:
            yield
        finally:
            for storage, size in zip(storages, sizes, strict=True):
                storage.resize_(size)
            for on_device, on_host in self._spans(storages):
                on_device.copy_(on_host, non_blocking=True)
            self._device.synchronize()
            if self._device.is_cpu:
                self._chunks.clear()  # Here they would double the memory that the update needs.

    def _spans(self, storages: Sequence[UntypedStorage]) -> Iterator[tuple[Tensor, Tensor]]:
        """Lay the storages end to end over the chunks, and yield each run of bytes with its place on the host."""
        position = 0
        for storage in storages:
            rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            while len(rest):
                index, offset = divmod(position, self._chunk_bytes)
                if index == len(self._chunks):
                    is_pinned = not self._device.is_cpu
                    self._chunks.append(torch.empty(self._chunk_bytes, dtype=torch.uint8, pin_memory=is_pinned))
                count = min(len(rest), self._chunk_bytes - offset)
                yield rest[:count], self._chunks[index][offset : offset + count]
                rest = rest[count:]
                position += count


def _movable_storages(tensors: Sequence[Tensor], keep: Iterable[Tensor], device: Device) -> list[UntypedStorage]:
    """Return each of the tensors' storages once, without those that are needed or on the host already."""
    if not tensors:
        return []
    needed = {tensor.untyped_storage().data_ptr() for tensor in keep}
    storages = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        is_on_device = tensor.device.type == device.torch_device.type
        if is_on_device and storage.resizable() and storage.data_ptr() not in needed:
            storages[storage.data_ptr()] = storage
    return list(storages.values())
