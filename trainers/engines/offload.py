"""rollout.offload."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def on_host(tensors: Iterable[Tensor], but: Iterable[Tensor]) -> Iterator[None]:
    """Frees the tensors' memory for the time being. It moves their storage, so every view of it stays valid.

    That serves all engines and optimizers alike, where DeepSpeed's own `offload_states` wants its FusedAdam.
    """
    tensors = list(tensors)
    needed = {tensor.untyped_storage().data_ptr() for tensor in but} if tensors else set()
    has_accelerator = not all(tensor.is_cpu for tensor in tensors)
    storages = {(s := t.untyped_storage()).data_ptr(): s for t in tensors if not (t.is_cpu and has_accelerator)}
    moved = []
    try:
        for storage in (s for address, s in storages.items() if address not in needed and s.resizable()):
            moved.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        yield
    finally:
        while moved:
            storage, copy = moved.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
