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
from trainers.config.hidden import is_marked
from trainers.config.schema import HardwareConfig
from trainers.run import run_files

PATH_LISTS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH")
ADDRESS_VARIABLES = ("HCCL_IF_IP", "VLLM_HOST_IP")  # Each names the address at which its own node listens.
PORTS_PER_DEVICE = 32
HCCL_CONNECT_SECONDS = (120, 7200)  # HCCL refuses a timeout outside this range.

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
# Where the general name is set, a profile must not set its vendor's own.
_SYNONYMS = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"], "PYTORCH_ALLOC_CONF")


def additions(job: Job, present: Mapping[str, str], nodes: int, first_device: int = 0) -> dict[str, str]:
    """The variables to set over `present`. One that is there wins, unless the command line gives it.

    Ports move up with the job's first device, which no other job on the node has.
    """
    hw = job.config.hw
    wanted = (hw.network_env if nodes > 1 else {}) | hw.env
    if "TORCH_FR_BUFFER_SIZE" in wanted:
        wanted.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(run_files.logs_dir(job.folder) / "flight-"))
    if hw.vendor == "ascend":
        wanted |= _for_ascend(job, wanted)
    if hw.interface:
        wanted |= {name: hw.interface for name in _INTERFACE_VARIABLES if name not in hw.env}
    added = {}
    for name, value in wanted.items():
        is_typed = job.is_typed(name) or (name in _INTERFACE_VARIABLES and "hw.interface" in job.given)
        if is_marked(value):
            continue  # as when a batch script is submitted by hand; the shell must have it
        if name in PATH_LISTS:
            added[name] = prepend(value, present.get(name))
        elif is_typed or not (name in present or _SYNONYMS.get(name) in {*present, *wanted}):
            added[name] = _shifted(value, first_device * PORTS_PER_DEVICE) if name in hw.ports else value
    if nodes == 1:  # The collectives' ports have no password, and no other machine needs them.
        added |= {name: "lo" for name in _INTERFACE_VARIABLES if not (name in hw.env and job.is_typed(name))}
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
    """With no empty entry, which would mean the working folder."""
    return os.pathsep.join(filter(None, [first, rest]))


def confine(hw: HardwareConfig, places: list[int]) -> None:
    """Keep this process, and all that it starts, to some of the devices or cores that it has."""
    if hw.device == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[place] for place in places])
        return
    chosen = [_visible(hw)[place] if _visible(hw) else str(place) for place in places]
    for name in [name for name in hw.masks if name in os.environ] or hw.masks[:1]:
        os.environ[name] = ",".join(chosen)


def first_device(hw: HardwareConfig) -> int:
    if job_id := os.environ.get("SLURM_JOB_ID"):  # Slurm may number every job's devices from 0
        return int(job_id) % 64
    return min((int(device) for device in _visible(hw) if device.isdigit()), default=0)


def locate(library: str) -> str | None:
    """Where a shared library is: in the interpreter's environment, or wherever the loader finds it."""
    for candidate in (str(Path(sys.prefix) / "lib" / library), library):
        env = os.environ | {"LD_PRELOAD": candidate, "LD_TRACE_LOADED_OBJECTS": "1"}  # lists, and runs nothing
        listing = subprocess.run([sys.executable], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if found := re.search(rf"(/\S*{re.escape(Path(library).name)}) \(0x", listing.stdout):
            return found[1]
    return None


def allow_open_files(wanted: int) -> int:
    """Raise the limit as far towards `wanted` as is allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _for_ascend(job: Job, wanted: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that follow from other keys, which a profile cannot state."""
    config, variables = job.config, {}
    if "HCCL_CONNECT_TIMEOUT" not in wanted:
        least, most = HCCL_CONNECT_SECONDS
        seconds = math.ceil(config.hw.timeout_minutes * 60)
        variables["HCCL_CONNECT_TIMEOUT"] = str(min(max(seconds, least), most))
    captures_graphs = config.rollout.name == "vllm" and not config.rollout.options.get("enforce_eager")
    if captures_graphs and wanted.get("TASK_QUEUE_ENABLE") == "2" and not job.is_typed("TASK_QUEUE_ENABLE"):
        variables["TASK_QUEUE_ENABLE"] = "1"  # torch_npu refuses to capture a graph under 2.
    return variables


def _visible(hw: HardwareConfig) -> list[str]:
    mask = next((os.environ[name] for name in hw.masks if name in os.environ), "")
    return [device.strip() for device in mask.split(",") if device.strip()]


def _shifted(value: str, by: int) -> str:
    return re.sub(r"\d+$", lambda port: str(int(port[0]) + by), value)
