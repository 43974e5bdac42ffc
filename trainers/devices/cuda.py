"""NVIDIA's GPUs, and those of AMD and Hygon, which torch also calls `cuda`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch

from trainers.devices.base import Device, Recorder

# For dense 16-bit products, by a part of the device's name; the first that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H800": 989, "H200": 989, "A100": 312, "A800": 312}


class Cuda(Device):
    """A GPU that torch drives through CUDA or HIP."""

    has_triton = True

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> Device:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each shape, and tiles have many.
        return super().initialize(kind, index, local_world_size)

    def runtime(self) -> dict[str, str]:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        found = {"CUDA": torch.version.cuda, "HIP": torch.version.hip, "NCCL": nccl}
        return {name: version for name, version in found.items() if version}

    def recorder(self) -> Recorder:
        return GraphRecorder()

    def has_bf16(self) -> bool:
        if torch.version.hip:
            # torch says yes for every HIP device. Those before the MI100, and Radeons before RDNA 3, only emulate it.
            architecture = torch.cuda.get_device_properties(self.torch_device).gcnArchName.partition(":")[0]
            if architecture in ("gfx908", "gfx90a"):
                return True
            return not architecture.startswith(("gfx8", "gfx90", "gfx10"))
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def allow_tf32(self, allowed: bool) -> None:
        torch.backends.cuda.matmul.allow_tf32 = allowed

    @contextlib.contextmanager
    def exact_fp32(self) -> Iterator[None]:
        was_allowed = torch.backends.cuda.matmul.allow_tf32
        self.allow_tf32(False)
        try:
            yield
        finally:
            self.allow_tf32(was_allowed)

    def peak_flops(self, precision: str) -> float:
        if precision != "fp32":
            for name, tflops in PEAK_TFLOPS.items():
                if name in self.name:
                    return tflops * 1e12
        return self.measure_flops(precision)


class GraphRecorder:
    """A Recorder of CUDA graphs, which share one memory pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        stream = _side_stream()
        torch.cuda.synchronize()
        # Libraries set themselves up in a first call on a stream. A wait is also safer to find here than in a capture.
        with warnings.catch_warnings(action="ignore"), torch.cuda.stream(stream):
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream, which a capture that fails does not. NCCL has a thread of its own.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Return the one stream that all captures use, since libraries keep a workspace for each stream."""
    return torch.cuda.Stream()
