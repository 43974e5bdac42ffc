"""What the trainer asks of a device. The answers here hold for any accelerator that torch has a module for."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from trainers.planning import host_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed. Only CUDA has an exception for that, and the others have a message."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


class Recorder(Protocol):
    """Records kernels into graphs. These share their memory, so one's results last until another is replayed."""

    def record(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Return what replays the kernels of `work`, and the tensor in which a replay leaves its result.

        It may call `work` twice, and raises if that waits for the device.
        """


@dataclass(frozen=True)
class Device:
    """One rank's device. A subclass overrides what its vendor does differently."""

    torch_device: torch.device
    local_world_size: int = 1  # The number of ranks on this node.

    is_cpu: ClassVar[bool] = False
    has_triton: ClassVar[bool] = False
    saturating_tokens: ClassVar[float] = math.inf  # A pack with more tokens is no faster for each.
    lookahead: ClassVar[int] = 16  # The number of decode steps between two synchronizations with the host.
    cache_share: ClassVar[float] = 0.95  # The KV cache's part of the free memory; the allocator loses the rest.
    benchmark_size: ClassVar[int] = 8192  # The side of the matrices that `measure_flops` multiplies.

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> "Device":
        """Make the device of that index this process's current one."""
        torch.get_device_module(kind).set_device(index)
        return cls(torch.device(kind, index), local_world_size)

    @property
    def module(self) -> Any:
        """torch's module for this kind of device, such as `torch.cuda`."""
        return torch.get_device_module(self.torch_device)

    @property
    def name(self) -> str:
        return self.module.get_device_name(self.torch_device)

    def runtime(self) -> dict[str, str]:
        """Return the versions of the vendor's software under torch."""
        return {}

    def recorder(self) -> Recorder | None:
        """Return a new recorder, or None if the device has no graphs."""
        return None

    def group_timeout(self, seconds: float) -> float:
        """Return the timeout to give a process group whose collectives may wait for `seconds`."""
        return seconds

    def has_bf16(self) -> bool:
        """Return whether bf16 is native here. Emulated, it is several times slower than fp32."""
        return self.module.is_bf16_supported()

    def resolve_precision(self, precision: str) -> str:
        """Return the precision, with `auto` replaced by what suits this device."""
        if precision != "auto":
            return precision
        return "bf16" if self.has_bf16() else "fp32"

    def dtype_for(self, precision: str) -> torch.dtype:
        return DTYPES[self.resolve_precision(precision)]

    def allow_tf32(self, allowed: bool) -> None:
        """Allow or forbid fp32 products in a shorter format, if the device has one."""

    def exact_fp32(self) -> AbstractContextManager[None]:
        """Return a context in which fp32 products are exact despite `allow_tf32`, on devices with native kernels."""
        return nullcontext()

    def synchronize(self) -> None:
        self.module.synchronize()

    def peak_flops(self, precision: str) -> float:
        """Return the maker's figure where it is known here, and otherwise what a large product reaches."""
        return self.measure_flops(precision)

    def measure_flops(self, precision: str) -> float:
        """Return the operations a second of a large matrix product."""
        size = self.benchmark_size
        matrix = torch.full((size, size), 1 / size, device=self.torch_device, dtype=self.dtype_for(precision))
        return 2 * size**3 / self.best_time(lambda: matrix @ matrix)

    def best_time(self, work: Callable[[], object], repeats: int = 3) -> float:
        """Return the seconds that the fastest of several calls of `work` takes, with its kernels."""
        times = []
        for _ in range(repeats):
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def empty_cache(self) -> None:
        """Release the memory that torch has cached, for another allocator on the same device."""
        self.module.empty_cache()

    def limit_heap_growth(self) -> None:
        """Return freed tensors to the system from now on, at some cost in speed. Only a CPU keeps them on the heap."""

    def host_bytes(self) -> int:
        """Return this rank's share of the host's memory."""
        return host_memory.total_bytes() // self.local_world_size

    def total_bytes(self) -> int:
        _, total = self.module.mem_get_info()
        return total

    def free_bytes(self) -> int:
        """Return how much more this process can allocate, counting what torch has cached."""
        free, _ = self.module.mem_get_info()
        cached = self.module.memory_reserved() - self.module.memory_allocated()
        return free + cached

    def peak_bytes(self) -> int:
        """Return the most that this process has had allocated at once."""
        return self.module.max_memory_allocated()
