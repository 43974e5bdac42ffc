"""The host's own cores and memory."""

import resource

import torch

from trainers.devices import heap
from trainers.devices.base import Device
from trainers.planning import host_memory


class Cpu(Device):
    """The host, which the ranks of a node share."""

    is_cpu = True
    saturating_tokens = 768
    lookahead = 1  # There is nothing to synchronize, and a finished sequence would cost its products.
    cache_share = 0.4  # Other programs need the host's memory too, and a lack of it gets a process killed.
    benchmark_size = 1024

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> Device:
        return cls(torch.device("cpu"), local_world_size)

    @property
    def name(self) -> str:
        threads = torch.get_num_threads()
        return "CPU (1 thread)" if threads == 1 else f"CPU ({threads} threads)"

    def has_bf16(self) -> bool:
        return torch.cpu._is_avx512_bf16_supported()

    def empty_cache(self) -> None:
        """Do nothing, since torch caches no memory on a CPU."""

    def limit_heap_growth(self) -> None:
        # The profile has glibc keep freed tensors, which makes the heap grow by half.
        heap.release_large_blocks()

    def total_bytes(self) -> int:
        return self.host_bytes()

    def free_bytes(self) -> int:
        return host_memory.available_bytes() // self.local_world_size

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB.
