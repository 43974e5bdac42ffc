"""All that differs between vendors once a worker runs: a file for each kind of device."""

import torch

from trainers.devices.base import DTYPES, Device, Recorder, is_out_of_memory
from trainers.devices.cpu import Cpu
from trainers.devices.cuda import Cuda
from trainers.devices.npu import Npu

__all__ = ["DTYPES", "Device", "Recorder", "get_device", "init_device", "is_out_of_memory"]

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "npu": Npu}


def init_device(kind: str, index: int, local_world_size: int) -> Device:
    return _KINDS[kind].initialize(kind, index, local_world_size)


def get_device(place: torch.device) -> Device:
    return _KINDS[place.type](place)
