"""What the trainer asks of a device. The answers here hold for any accelerator that torch has a module for."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import psutil
import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's has a class of its own."""
    is_worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (isinstance(error, RuntimeError) and is_worded)


class Recorder(Protocol):
    """Records kernels into graphs. These share their memory, so one's results last until another is replayed."""

    def record(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Return what replays the kernels of `work`, and the tensor in which a replay leaves its result.

        It may call `work` twice, and raises if that waits for the device.
        """


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    local_world_size: int = 1  # ranks on this node, this one included

    is_cpu: ClassVar[bool] = False
    has_triton: ClassVar[bool] = False
    saturating_tokens: ClassVar[float] = math.inf  # in a pack, beyond which its products are no faster
    lookahead: ClassVar[int] = 16  # tokens that it decodes before the host looks at them
    cache_share: ClassVar[float] = 0.95  # of its free memory, for a KV cache; the allocator loses the rest
    trial_width: ClassVar[int] = 8192  # of a matrix whose product shows the device's rate

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> "Device":
        """Make it this process's own."""
        torch.get_device_module(kind).set_device(index)
        return cls(torch.device(kind, index), local_world_size)

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.torch_device)

    @property
    def name(self) -> str:
        return self.module.get_device_name(self.torch_device)

    def runtime(self) -> dict[str, str]:
        """The versions of the vendor's software under torch."""
        return {}

    def recorder(self) -> Recorder | None:
        return None

    def group_timeout(self, seconds: float) -> float:
        """For collectives."""
        return seconds

    def has_bf16(self) -> bool:
        """Whether bf16 is native here. Emulated, it is several times slower than fp32."""
        return self.module.is_bf16_supported()

    def resolve_precision(self, precision: str) -> str:
        return ("bf16" if self.has_bf16() else "fp32") if precision == "auto" else precision

    def dtype_for(self, precision: str) -> torch.dtype:
        return DTYPES[self.resolve_precision(precision)]

    def allow_tf32(self, allowed: bool) -> None:
        """Where the device has such a format."""

    def exact_fp32(self) -> AbstractContextManager[None]:
        """Within it, fp32 products are exact whatever `allow_tf32` was told, on devices that have native kernels."""
        return nullcontext()

    def synchronize(self) -> None:
        self.module.synchronize()

    def peak_flops(self, precision: str) -> float:
        """The maker's figure where it is known here, else what a large product reaches."""
        return self.measure_flops(precision)

    def measure_flops(self, precision: str) -> float:
        size = self.trial_width
        matrix = torch.full((size, size), 1 / size, device=self.torch_device, dtype=self.dtype_for(precision))
        return 2 * size**3 / self.best_time(lambda: matrix @ matrix)

    def best_time(self, work: Callable[[], object], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def empty_cache(self) -> None:
        """For another allocator on the same device."""
        self.module.empty_cache()

    def limit_heap_growth(self) -> None:
        """From now on, where that can be had for some speed."""

    def host_bytes(self) -> int:
        """This rank's share of them."""
        return psutil.virtual_memory().total // self.local_world_size

    def total_bytes(self) -> int:
        return self.module.mem_get_info()[1]

    def free_bytes(self) -> int:
        return self.module.mem_get_info()[0] + self.module.memory_reserved() - self.module.memory_allocated()

    def peak_bytes(self) -> int:
        return self.module.max_memory_allocated()
