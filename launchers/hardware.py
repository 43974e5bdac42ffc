"""Fit a hardware profile to this machine: its devices, and the workers' environment."""

import functools
import os
import subprocess
from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from trainers.config.errors import ConfigError
from trainers.config.schema import HardwareConfig
from trainers.config.usage import CONF_DIR

# Two names for one setting: where the user has set the second, a profile must not set the first.
_SYNONYMS = {"PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_ALLOC_CONF"}


def detect(hw: DictConfig, python: str) -> None:
    """Turn `hw=auto` into the profile for what is here, under the keys that the user has set."""
    gpus = count_gpus(python)
    profile = OmegaConf.load(CONF_DIR / "hw" / ("cuda1.yaml" if gpus else "cpu.yaml"))
    profile.devices = gpus or 1
    hw.device = profile.device
    hw.env = OmegaConf.merge(profile.env, hw.env)
    hw.micro_tokens = hw.micro_tokens or profile.micro_tokens
    for key in ("backend", "devices"):
        if hw[key] is None:
            hw[key] = getattr(profile, key)


def check_devices(hw: HardwareConfig, python: str) -> None:
    if hw.device == "cuda" and (gpus := count_gpus(python)) < (hw.devices or 1):
        fix = f"hw.devices={gpus} or hw=auto" if gpus else "hw=cpu, or check the driver and torch's CUDA build"
        raise ConfigError(f"hw.devices={hw.devices} needs as many GPUs, and torch sees {gpus}. Use {fix}.")


@functools.cache
def count_gpus(python: str) -> int:
    """Ask the workers' own torch: a driver's tools know neither its build nor the device mask."""
    code = "import torch; print(torch.cuda.device_count())"
    probe = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"{python} cannot import torch ({cause}). Install it there, or set launcher.python.")
    return int(probe.stdout.split()[-1])


def environment(hw: HardwareConfig, given: Collection[str]) -> dict[str, str]:
    """The variables to add for the workers. One that is already set wins, unless its key is in `given`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = {"OMP_NUM_THREADS": str(max(1, cores // (hw.devices or 1))), **hw.env}
    return {
        name: value
        for name, value in wanted.items()
        if f"hw.env.{name}" in given or not {name, _SYNONYMS.get(name, name)} & os.environ.keys()
    }
