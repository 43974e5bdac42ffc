"""Fits a hardware profile to the node that this runs on."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

from packaging.version import Version

from trainers.config.checks import check
from trainers.config.errors import ConfigError, RunError
from trainers.config.groups import option_values
from trainers.config.schema import Config, HardwareConfig
from trainers.run import versions

PROFILES = {"cpu": "cpu", "cuda": "cuda1", "rocm": "rocm8", "dtk": "dtk8", "ascend": "ascend8"}
OLDEST_TORCH = Version("2.9")
DEVICE_FILES = ("/dev/nvidia0", "/dev/kfd", "/dev/davinci0")

# This script asks the workers' own torch: a driver's tools know neither its build nor the device mask.
_QUERY = '''
import ctypes, importlib.metadata, importlib.util, json, os, re, runpy

def is_sure_to_see_none():
    """Tell without the seconds of importing torch: by a stock build for CPUs, or one for CUDA that has no driver."""
    try:
        folder = os.path.dirname(importlib.util.find_spec("torch").origin)
        build = runpy.run_path(os.path.join(folder, "version.py"))["__version__"].partition("+")[2]
    except Exception:
        return False
    if not re.fullmatch("cu[0-9]+", build):
        return build == "cpu"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return not os.path.exists("/dev/nvidiactl")  # With a driver, torch may know another way to its library.
    return False

if importlib.util.find_spec("torch_npu"):
    import torch, torch_npu
    vendor = "ascend"
    count = torch.npu.device_count()
elif is_sure_to_see_none():
    vendor = "cuda"
    count = 0
else:
    import torch
    vendor = "cuda"
    if torch.version.hip:
        build = importlib.metadata.version("torch") + os.environ.get("ROCM_PATH", "")
        vendor = "dtk" if os.environ.get("DTKROOT") or "dtk" in build else "rocm"
    count = torch.cuda.device_count()
print()  # A vendor's banner may have left its line open.
print(json.dumps([vendor, count]))
'''


def detect(config: Config) -> list[str]:
    """Check the profile against this node's devices, or under `hw=auto` choose it. Return warnings."""
    hw = config.hw
    _require_recent_torch()
    notices = _untested_libraries(config)
    if hw.vendor == "cpu":
        return notices

    vendor, count = query_devices()
    warnings = []
    if hw.vendor == "auto":
        if count == 0:
            warnings = _unseen_devices()
        if warnings and config.command == "doctor":
            raise RunError(warnings[0])
        apply_profile(config, vendor if count else "cpu")
        check(config)
    elif count:
        _require_vendor(hw, vendor)
    hw.devices = hw.devices or count or 1
    if hw.vendor != "cpu" and count < hw.devices:
        raise _too_few_devices(hw, count)
    return warnings + notices


def query_devices() -> tuple[str, int]:
    """Return whose devices torch is built for, and how many of them it sees."""
    result = subprocess.run(
        [sys.executable, "-c", _QUERY], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise ConfigError(
            f"{sys.executable} cannot import torch ({cause}). "
            "Install it there, set launcher.python, or give the vendor's script as hw.setup_scripts."
        )
    json_lines = [line for line in result.stdout.splitlines() if line.startswith('["')]
    vendor, count = json.loads(json_lines[-1])
    return vendor, count


def apply_profile(config: Config, vendor: str) -> None:
    """Fill the `hw` keys that are not set from the vendor's profile."""
    hw = config.hw
    profile = option_values("hw", PROFILES[vendor])
    for name in (field.name for field in fields(HardwareConfig)):
        if name not in profile or name in ("devices", "setup_scripts"):
            continue
        own = getattr(hw, name)
        if isinstance(own, dict):
            setattr(hw, name, profile[name] | own)
        elif not own or own == "auto":
            setattr(hw, name, profile[name])
    config.train.micro_tokens = config.train.micro_tokens or hw.micro_tokens


def _require_recent_torch() -> None:
    """Refuse an old torch. The package sets no bound, since pip would then replace a vendor's build."""
    version = versions.installed().get("torch")
    if version and Version(version).release < OLDEST_TORCH.release:
        raise ConfigError(f"{_describe_torch()}, and {OLDEST_TORCH} or later is needed. Install your vendor's.")


def _describe_torch() -> str:
    version = versions.installed().get("torch") or "of no known version"
    return f"{sys.executable} has torch {version}"


def _untested_libraries(config: Config) -> list[str]:
    """Return a notice if transformers is untested. Only the workers know whether DeepSpeed is used, and say so."""
    if config.algo.needs.includes("own_module"):
        return []
    notice = versions.untested_notice("transformers", versions.installed().get("transformers"))
    return [notice] if notice else []


def _unseen_devices() -> list[str]:
    """Return a warning for each driver's file on a node where torch sees no device, unless a mask explains that."""
    if any(name.endswith("_VISIBLE_DEVICES") for name in os.environ):
        return []
    return [
        f"There is a {file}, and torch sees no device. Check the driver and torch's build."
        for file in DEVICE_FILES
        if Path(file).exists()
    ]


def _require_vendor(hw: HardwareConfig, vendor: str) -> None:
    if vendor == hw.vendor or {vendor, hw.vendor} == {"rocm", "dtk"}:  # Those two are hard to tell apart.
        return
    raise ConfigError(f"The profile is for {hw.vendor}, and torch drives {vendor} devices. Use hw={PROFILES[vendor]}.")


def _too_few_devices(hw: HardwareConfig, count: int) -> ConfigError:
    if count:
        fix = f"hw.devices={count} or hw=auto"
    else:
        needed = "torch_npu" if hw.vendor == "ascend" else f"a {hw.vendor} build of torch"
        fix = f"hw=cpu, or check the driver and that there is {needed}"
    return ConfigError(
        f"hw.devices={hw.devices} needs as many devices, and torch sees {count} ({_describe_torch()}). Use {fix}."
    )
