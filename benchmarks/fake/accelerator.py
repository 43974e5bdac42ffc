"""What stands in for an accelerator, its kernels and the other ranks. It changes the process for good."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.fake.ledger import Ledger
from trainers import devices
from trainers.config.schema import HardwareConfig
from trainers.devices import Device
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers
from trainers.kernels import dispatch
from trainers.kernels.triton import TritonBackend
from trainers.kernels.triton.tiles import MIN_SHARED_MEMORY
from trainers.models import fast_path, fused


@dataclasses.dataclass(frozen=True)
class FakeAccelerator(Device):
    """A device whose tensors lie on the CPU, and for which the trainer takes an accelerator's branches."""

    capacity: float = math.inf
    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    def synchronize(self) -> None:
        """Do nothing, since no work is queued."""

    def free_bytes(self) -> int:
        return int(self.capacity - self.ledger.live)


class _IdleTriton(TritonBackend):
    """The Triton backend with all of its allocations, and no launch."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Leave the results as they were allocated."""

    def shared_memory(self, like: Tensor) -> int:
        return MIN_SHARED_MEMORY

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _FusedNorm.apply(hidden, weight)


class _FusedNorm(torch.autograd.Function):
    """Allocates and keeps what torch's `_fused_rms_norm` does on a GPU. On a CPU that is a chain of fp32 operations."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        inverse_rms = hidden.new_empty(hidden.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        hidden, weight, _ = ctx.saved_tensors
        return torch.empty_like(hidden), torch.empty_like(weight)


class _EchoingLinks:
    """Every other rank is taken to send what this one does."""

    def all_reduce(self, members: range, message: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        return merge([message] * len(members))


class _LoneCoordinator(StoreCoordinator):
    """One rank of many, which waits for none of the others."""

    @property
    def links(self) -> Any:
        return _EchoingLinks()

    def heartbeat(self) -> None:
        """Tell no one."""

    def barrier(self) -> None:
        """Go on at once."""


def install_accelerator(hw: HardwareConfig, capacity: float, ledger: Ledger) -> Device:
    """Make CPU tensors pass for those of the profile's device, with the kernels that it would run."""
    has_triton = devices._KINDS[hw.device].has_triton and hw.kernels != "portable"
    backend = _IdleTriton() if has_triton else dispatch.PORTABLE
    # These two comparisons with a reference read values.
    vars(dispatch)["_first_selection"] = lambda *_: backend
    fast_path.TOLERANCE = math.inf
    fused.fuse = _disable_current_modes()(fused.fuse)  # It compares on weights of its own, and so can have values.
    devices._KINDS["cpu"] = FakeAccelerator
    torch.Tensor.is_cpu = False
    return FakeAccelerator(torch.device("cpu"), capacity=capacity, ledger=ledger)


def join_fake_group(rank: int, ranks: int) -> Peers:
    """Become that rank of torch's fake process group."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")  # DeepSpeed reads these.
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    # The stages of a pipeline vote on whether they know their messages' shapes. Ours all do, which is a 1.
    vars(dist)["recv"] = lambda tensor, **_: tensor.fill_(1)
    return Peers(_LoneCoordinator(rank, ranks))
