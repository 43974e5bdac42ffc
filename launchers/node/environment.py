"""The workers' environment: a profile's variables under those that a node already has."""

import math
import os
import re
import resource
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from launchers.job import Job
from launchers.protocol import network
from trainers.config.errors import ConfigError
from trainers.config.schema import HardwareConfig
from trainers.config.secrets.redaction import is_marked
from trainers.run import run_files

PATH_LISTS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH")
ADDRESS_VARIABLES = ("HCCL_IF_IP", "VLLM_HOST_IP")  # Each names the address at which its own node listens.
PORTS_PER_DEVICE = 32
HCCL_CONNECT_SECONDS = (120, 7200)  # HCCL refuses a timeout outside this range.

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
# Where the general name is set, a profile must not set its vendor's own.
_SYNONYMS = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"], "PYTORCH_ALLOC_CONF")


def additions(job: Job, present: Mapping[str, str], nodes: int, first_device: int = 0) -> dict[str, str]:
    """Return the variables to set over `present`. One that is there wins, unless the command line gives it.

    Ports move up with the job's first device, which no other job on the node has.
    """
    hw = job.config.hw
    wanted = _wanted_variables(job, nodes)
    typed = job.given + job.typed_before
    added = {}
    for name, value in wanted.items():
        if is_marked(value):
            continue  # A secret is missing when a batch script is submitted by hand. The shell must then have it.
        if name in PATH_LISTS:
            added[name] = prepend(value, present.get(name))
            continue
        is_typed = job.is_typed(name) or (name in _INTERFACE_VARIABLES and "hw.interface" in typed)
        synonym = _SYNONYMS.get(name)
        is_set = name in present or synonym in {*present, *wanted}
        if is_typed or not is_set:
            added[name] = _shift_port(value, first_device * PORTS_PER_DEVICE) if name in hw.ports else value
    if nodes == 1:  # The collectives' ports have no password, and no other machine needs them.
        for name in _INTERFACE_VARIABLES:
            if not (name in hw.env and job.is_typed(name)):
                added[name] = "lo"
    return added


def forget_other_hosts(hw: HardwareConfig) -> None:
    """Unset the addresses that this node has inherited from another, as Slurm hands down the submitting shell's."""
    configured = hw.network_env | hw.env
    for name in ADDRESS_VARIABLES:
        if name in configured and network.is_foreign(configured[name]):
            raise ConfigError(
                f"{name}={configured[name]} is another host's address, and hw.env goes to all hosts. "
                "Set hw.interface in its place, or export it in one of hw.setup_scripts."
            )
        if network.is_foreign(os.environ.get(name, "")):
            del os.environ[name]


def prepend(first: str, rest: str | None) -> str:
    """Return a list of paths with `first` in front. It gets no empty entry, which would mean the working folder."""
    return os.pathsep.join(filter(None, [first, rest]))


def confine(hw: HardwareConfig, slots: list[int]) -> None:
    """Keep this process, and all that it starts, to some of the devices or cores that it has."""
    if hw.device == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[slot] for slot in slots])
        return
    visible = _visible_devices(hw)
    chosen = [visible[slot] if visible else str(slot) for slot in slots]
    masks_in_use = [name for name in hw.masks if name in os.environ]
    for name in masks_in_use or hw.masks[:1]:
        os.environ[name] = ",".join(chosen)


def first_device(hw: HardwareConfig) -> int:
    """Return a number that sets this job apart from the others on the node: its lowest device, where that tells."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id:  # Slurm may number every job's devices from 0.
        return int(job_id) % 64
    return min((int(device) for device in _visible_devices(hw) if device.isdigit()), default=0)


def locate(library: str) -> str | None:
    """Return where a shared library is: in the interpreter's environment, or wherever the loader finds it."""
    for candidate in (str(Path(sys.prefix) / "lib" / library), library):
        # The loader then lists what it would load, and runs nothing.
        env = os.environ | {"LD_PRELOAD": candidate, "LD_TRACE_LOADED_OBJECTS": "1"}
        listing = subprocess.run([sys.executable], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        found = re.search(rf"(/\S*{re.escape(Path(library).name)}) \(0x", listing.stdout)
        if found:
            return found[1]
    return None


def allow_open_files(wanted: int) -> int:
    """Raise the limit as far towards `wanted` as is allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    limit = max(soft, allowed)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _wanted_variables(job: Job, nodes: int) -> dict[str, str]:
    """Return the variables that the config asks for, with those that follow from its other keys."""
    hw = job.config.hw
    wanted = hw.network_env | hw.env if nodes > 1 else dict(hw.env)
    if "TORCH_FR_BUFFER_SIZE" in wanted:
        wanted.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(run_files.logs_dir(job.folder) / "flight-"))
    if hw.vendor == "ascend":
        wanted |= _for_ascend(job, wanted)
    if hw.interface:
        wanted |= {name: hw.interface for name in _INTERFACE_VARIABLES if name not in hw.env}
    return wanted


def _for_ascend(job: Job, wanted: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that follow from other keys, which a profile cannot state."""
    config = job.config
    variables = {}
    if "HCCL_CONNECT_TIMEOUT" not in wanted:
        least, most = HCCL_CONNECT_SECONDS
        seconds = math.ceil(config.hw.timeout_minutes * 60)
        variables["HCCL_CONNECT_TIMEOUT"] = str(min(max(seconds, least), most))
    captures_graphs = config.rollout.name == "vllm" and not config.rollout.options.get("enforce_eager")
    if captures_graphs and wanted.get("TASK_QUEUE_ENABLE") == "2" and not job.is_typed("TASK_QUEUE_ENABLE"):
        variables["TASK_QUEUE_ENABLE"] = "1"  # torch_npu refuses to capture a graph under 2.
    return variables


def _visible_devices(hw: HardwareConfig) -> list[str]:
    """Return the entries of the first device mask that is set, or none."""
    mask = next((os.environ[name] for name in hw.masks if name in os.environ), "")
    return [device.strip() for device in mask.split(",") if device.strip()]


def _shift_port(value: str, by: int) -> str:
    return re.sub(r"\d+$", lambda port: str(int(port[0]) + by), value)
