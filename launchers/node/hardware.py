"""Fit a hardware profile to the node that this runs on."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from packaging.version import Version

from trainers.config.checks import check
from trainers.config.errors import ConfigError, RunError
from trainers.config.groups import CONF_DIR
from trainers.config.schema import Config, HardwareConfig
from trainers.run import versions

PROFILES = {"cpu": "cpu", "cuda": "cuda1", "rocm": "rocm8", "dtk": "dtk8", "ascend": "ascend8"}
OLDEST_TORCH = (2, 9)
DEVICE_FILES = ("/dev/nvidia0", "/dev/kfd", "/dev/davinci0")

# Asks the workers' own torch: a driver's tools know neither its build nor the device mask.
_QUERY = """
import importlib.metadata, importlib.util, json, os, torch
if importlib.util.find_spec("torch_npu"):
    import torch_npu
    vendor, count = "ascend", torch.npu.device_count()
else:
    is_dtk = os.environ.get("DTKROOT") or "dtk" in importlib.metadata.version("torch") + os.environ.get("ROCM_PATH", "")
    vendor, count = ("dtk" if is_dtk else "rocm") if torch.version.hip else "cuda", torch.cuda.device_count()
print()
print(json.dumps([vendor, count]))
"""


def detect(config: Config) -> list[str]:
    """Check the profile against this node's devices, or under `hw=auto` choose it. Returns warnings."""
    hw = config.hw
    build = _require_torch()
    notices = _untested_libraries(config)
    if hw.vendor == "cpu":
        return notices
    vendor, count = query_devices()
    warnings = []
    if hw.vendor == "auto":
        is_masked = any(name.endswith("_VISIBLE_DEVICES") for name in os.environ)
        for file in (file for file in DEVICE_FILES if not (count or is_masked) and Path(file).exists()):
            warnings.append(f"There is a {file}, and torch sees no device. Check the driver and torch's build.")
        if warnings and config.command == "doctor":
            raise RunError(warnings[0])
        apply_profile(config, vendor if count else "cpu")
        check(config)
    elif count and vendor != hw.vendor and {vendor, hw.vendor} != {"rocm", "dtk"}:  # those two are hard to tell apart
        raise ConfigError(
            f"The profile is for {hw.vendor}, and torch drives {vendor} devices. Use hw={PROFILES[vendor]}."
        )
    hw.devices = hw.devices or count or 1
    if hw.vendor != "cpu" and count < hw.devices:
        needed = "torch_npu" if hw.vendor == "ascend" else f"a {hw.vendor} build of torch"
        fix = f"hw.devices={count} or hw=auto" if count else f"hw=cpu, or check the driver and that there is {needed}"
        raise ConfigError(
            f"hw.devices={hw.devices} needs as many devices, and torch sees {count} ({build}). Use {fix}."
        )
    return warnings + notices


def _untested_libraries(config: Config) -> list[str]:
    """DeepSpeed's notice comes from its engine, since under engine=auto only the workers know whether it is used."""
    if config.algo.needs.includes("own_module"):
        return []
    notice = versions.untested_notice("transformers", versions.installed().get("transformers"))
    return [notice] if notice else []


def _require_torch() -> str:
    """Returns which there is. The package names no version, since pip would then replace a vendor's older build."""
    version = versions.installed().get("torch")
    build = f"{sys.executable} has torch {version or 'of no known version'}"
    if version and Version(version).release < OLDEST_TORCH:
        raise ConfigError(f"{build}, and {'.'.join(map(str, OLDEST_TORCH))} or later is needed. Install your vendor's.")
    return build


def query_devices() -> tuple[str, int]:
    """Whose devices torch is built for, and how many of them it sees."""
    answer = subprocess.run(
        [sys.executable, "-c", _QUERY], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise ConfigError(
            f"{sys.executable} cannot import torch ({cause}). "
            "Install it there, set launcher.python, or give the vendor's script as hw.setup_scripts."
        )
    vendor, count = json.loads(next(line for line in reversed(answer.stdout.splitlines()) if line.startswith('["')))
    return vendor, count


def apply_profile(config: Config, vendor: str) -> None:
    """The vendor's profile, beneath the keys that are set."""
    hw = config.hw
    profile: dict[str, Any] = yaml.safe_load((CONF_DIR / "hw" / f"{PROFILES[vendor]}.yaml").read_text())
    for name in {field.name for field in fields(HardwareConfig)} & profile.keys() - {"devices", "setup_scripts"}:
        own = getattr(hw, name)
        is_unset = not own or own == "auto"
        setattr(hw, name, profile[name] | own if isinstance(own, dict) else profile[name] if is_unset else own)
    config.train.micro_tokens = config.train.micro_tokens or hw.micro_tokens
