"""The one place that knows what kind of device a rank has."""

import contextlib
import functools
import importlib
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
import torch

from trainers import heap

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# By a part of the device's name; the first that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H800": 989, "H200": 989, "A100": 312, "A800": 312}


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's has a class of its own."""
    is_worded = isinstance(error, RuntimeError) and any(
        w in str(error) for w in ("out of memory", "can't allocate memory")
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worded


class Recorder:
    """Records kernels into graphs. These share their memory, so one's results last until another is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), _side_stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Within it, whatever would wait for the device raises, which is safer before a recording than during one."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator cannot do so during a recording, and earlier pools are dead
        with warnings.catch_warnings(action="ignore"), torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
                if self._graph:
                    self.end()
        torch.cuda.synchronize()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has a thread of its own

    def end(self) -> Callable[[], None]:
        """Returns what replays the kernels since `begin`."""
        graph, self._graph = self._graph, None
        assert graph
        graph.capture_end()
        return graph.replay


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process, since libraries keep work space for each."""
    return torch.cuda.Stream()


@dataclass(frozen=True)
class Device:
    place: torch.device
    neighbours: int = 1  # ranks on this node, this one included

    @classmethod
    def open(cls, kind: str, index: int, neighbours: int) -> "Device":
        if kind == "cpu":
            return cls(torch.device("cpu"), neighbours)
        if kind == "npu":
            importlib.import_module("torch_npu")  # which makes `npu` a device, and `hccl` a backend
        else:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and tiles have many
        torch.get_device_module(kind).set_device(index)
        return cls(torch.device(kind, index), neighbours)

    @property
    def is_cpu(self) -> bool:
        return self.place.type == "cpu"

    @property
    def name(self) -> str:
        if self.is_cpu:
            threads = torch.get_num_threads()
            return f"CPU ({threads} thread{'s' * (threads > 1)})"
        return torch.get_device_module(self.place).get_device_name(self.place)

    @property
    def has_triton(self) -> bool:
        return self.place.type == "cuda"

    def recorder(self) -> "Recorder | None":
        return Recorder() if self.place.type == "cuda" else None

    def has_bf16(self) -> bool:
        """Whether bf16 is native here. Emulated, it is several times slower than fp32."""
        if self.is_cpu:
            return torch.cpu._is_avx512_bf16_supported()
        if self.place.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.get_device_module(self.place).is_bf16_supported()

    def group_timeout(self, seconds: float) -> float:
        """For collectives. HCCL has a timeout of its own, which must run out first."""
        return (
            max(seconds, float(os.environ.get("HCCL_EXEC_TIMEOUT", 1836)) + 60) if self.place.type == "npu" else seconds
        )

    def settle(self, precision: str) -> str:
        return ("bf16" if self.has_bf16() else "fp32") if precision == "auto" else precision

    def dtype_for(self, precision: str) -> torch.dtype:
        return DTYPES[self.settle(precision)]

    def allow_tf32(self, allowed: bool) -> None:
        if self.place.type == "npu":
            torch.get_device_module(self.place).matmul.allow_hf32 = allowed
        else:
            torch.backends.cuda.matmul.allow_tf32 = allowed

    def runtime(self) -> dict[str, str]:
        """The versions of the vendor's software under torch."""
        found = {"CUDA": torch.version.cuda, "HIP": torch.version.hip}
        if self.place.type == "cuda":
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        if self.place.type == "npu":
            found["torch_npu"] = sys.modules["torch_npu"].__version__
        return {name: version for name, version in found.items() if version}

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def peak_flops(self, precision: str, given_tflops: float | None = None) -> float:
        """The maker's figure for dense 16-bit products where it is known here, else what a large product reaches."""
        listed = [rate for name, rate in PEAK_TFLOPS.items() if name in self.name and precision != "fp32"]
        rate = given_tflops or next(iter(listed), None)
        return rate * 1e12 if rate else self.measure_flops(precision)

    def measure_flops(self, precision: str) -> float:
        size = 1024 if self.is_cpu else 8192
        matrix = torch.full((size, size), 1 / size, device=self.place, dtype=self.dtype_for(precision))
        return 2 * size**3 / self.least_seconds(lambda: matrix @ matrix)

    def least_seconds(self, work: Callable[[], object], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def release_cache(self) -> None:
        """For another allocator on the same device."""
        if not self.is_cpu:
            torch.get_device_module(self.place).empty_cache()

    def spare_memory(self) -> None:
        """At some cost in speed. On a CPU the profile has glibc keep freed tensors, and the heap grows by half."""
        if self.is_cpu:
            heap.spare()

    def host_bytes(self) -> int:
        """This rank's share of them."""
        return psutil.virtual_memory().total // self.neighbours

    def total_bytes(self) -> int:
        if self.is_cpu:
            return self.host_bytes()
        return torch.get_device_module(self.place).mem_get_info()[1]

    def free_bytes(self) -> int:
        if self.is_cpu:
            return psutil.virtual_memory().available // self.neighbours
        module = torch.get_device_module(self.place)
        return module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated()

    def peak_bytes(self) -> int:
        if self.is_cpu:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return torch.get_device_module(self.place).max_memory_allocated()
