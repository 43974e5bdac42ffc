"""The device for the parts that compute in their own process."""

import os

import torch

from trainers.acceptance.outcome import Machine
from trainers.devices import Device, init_device


def first_device(machine: Machine) -> Device:
    """Set up the machine's first device, as the only worker of a run would."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    return init_device(machine.config.hw.device, index=0, local_world_size=1)
