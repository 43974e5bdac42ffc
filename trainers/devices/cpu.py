"""The host's own cores and memory."""

import resource

import psutil
import torch

from trainers.devices import heap
from trainers.devices.base import Device


class Cpu(Device):
    is_cpu = True
    saturating_tokens = 768
    lookahead = 1  # Looking costs nothing here, and a finished row would cost its products.
    cache_share = 0.4  # Other programs need the host's memory too, and a lack of it gets a process killed.
    trial_width = 1024

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> Device:
        return cls(torch.device("cpu"), local_world_size)

    @property
    def name(self) -> str:
        threads = torch.get_num_threads()
        return f"CPU ({threads} thread{'s' * (threads > 1)})"

    def has_bf16(self) -> bool:
        return torch.cpu._is_avx512_bf16_supported()

    def empty_cache(self) -> None:
        """It has none."""

    def limit_heap_growth(self) -> None:
        """The profile has glibc keep freed tensors, and the heap grows by half."""
        heap.spare()

    def total_bytes(self) -> int:
        return self.host_bytes()

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available // self.local_world_size

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
