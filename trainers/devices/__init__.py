"""All that differs between vendors once a worker runs: a file for each kind of device."""

import torch

from trainers.devices.base import DTYPES, Device, Recorder, is_out_of_memory
from trainers.devices.cpu import Cpu
from trainers.devices.cuda import Cuda
from trainers.devices.npu import Npu

__all__ = ["DTYPES", "Device", "Recorder", "get_device", "init_device", "is_out_of_memory"]

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "npu": Npu}


def init_device(kind: str, index: int, local_world_size: int) -> Device:
    """Make the node's device of that index this process's own, and return it."""
    return _KINDS[kind].initialize(kind, index, local_world_size)


def get_device(torch_device: torch.device) -> Device:
    """Return the Device for where a tensor lies. Unlike `init_device`, it changes nothing in the process."""
    return _KINDS[torch_device.type](torch_device)
