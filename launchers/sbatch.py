"""The batch script, and the options with which it is submitted."""

import math
import re
from pathlib import Path

from launchers import shell
from launchers.control import grace
from launchers.job import Job
from trainers.config.errors import ConfigError
from trainers.config.secrets import detection
from trainers.config.stored import secrets_of
from trainers.run import run_files

LOG = "logs/slurm.log"
CPUS_PER_ACCELERATOR = 4
REQUEUE_SECONDS = 30
MAX_WARNING_SHARE = 0.25  # The warning of the time limit comes at most this share of it early.
MAX_WARNING_SECONDS = 65535  # The most that sbatch takes.

_RESOURCES = ("partition", "nodes", "cpus-per-task", "gres", "mem", "mem-per-cpu", "time")
# The launcher depends on its own values for these.
_RESERVED = {
    "nodes", "ntasks", "ntasks-per-node", "output", "error", "open-mode", "chdir", "export", "wrap", "array", "wait",
    "signal", "test-only", "clusters",
}  # fmt: skip


def job_file(job: Job) -> Path:
    """Return the file from which the script reads the job."""
    return run_files.logs_dir(job.folder) / "job.json"


def script(job: Job, srun: list[str]) -> str:
    """Return the batch script. It is submitted from the run's folder, so that no directive has a path of the user's."""
    secrets = [secret for _, secret in secrets_of(job.config)]
    lines = ["#!/bin/bash"]
    for name, value in directives(job).items():
        if value == "true":
            lines.append(f"#SBATCH --{name}")
        elif value in secrets:  # `options` has the true value, which beats this one.
            lines.append(f"#SBATCH --{name}={_quote(detection.HIDDEN)}")
        else:
            lines.append(f"#SBATCH --{name}={_quote(value)}")
    lines += [
        "",
        "# To submit this again by hand, do so from the run's folder. It reads its keys from logs/job.json.",
        "trap '' USR1  # the warning of the time limit, until Python can take it",
        "exec {unsourced}< <(env -0)  # for srun, since each node sources the set-up scripts itself",
    ]
    arguments = f'-m launchers.allocation {shell.quote(str(job_file(job)))} "$unsourced" {shell.join(srun)}'
    lines += shell.boot(job, arguments, only_from=job.folder)
    return "\n".join(lines) + "\n"


def options(job: Job) -> list[str]:
    """Return the directives again, for sbatch's command line. In the script, SBATCH_ variables would beat them."""
    # Slurm reads a `%` in any part of the path as a pattern, unless a backslash is there too.
    path = str(job.folder / LOG)
    output = path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
    values = directives(job) | {"output": output}
    return [f"--{name}" if value == "true" else f"--{name}={value}" for name, value in values.items()]


def describe_request(job: Job) -> str:
    """Return a sentence on the resources that the job asks for."""
    resources = ", ".join(f"{name}={value}" for name, value in directives(job).items() if name in _RESOURCES)
    return f"It asks for {resources}, which launcher.nodes and the `slurm` keys set."


def directives(job: Job) -> dict[str, str]:
    """Return sbatch's long options by their names. The value `true` stands for a bare flag."""
    slurm = job.config.slurm
    memory_option, memory = _memory(job)
    extra = _extra_directives(job)
    gres = _gres(job, extra)
    values = {
        "job-name": _job_name(job),
        "nodes": job.config.launcher.nodes or 1,
        "ntasks-per-node": 1,
        "cpus-per-task": _cpus_per_task(job, gres),
        "gres": gres,
        memory_option: memory,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "output": LOG,
        "open-mode": "append",
        "export": "ALL",
    }
    if slurm.requeue:
        values["requeue"] = "true"
        values["signal"] = f"B:USR1@{_warning_seconds(job)}"
    else:
        values["no-requeue"] = "true"

    result = {name: str(value) for name, value in (values | extra).items() if value not in (None, "false")}
    for name, value in result.items():
        if not value.isprintable():
            raise ConfigError(f"The value of Slurm's --{name} has a line break or a control character. Take it out.")
    return result


def limit_seconds(time_limit: str | None) -> float:
    """Read a time limit as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Any other, or 0, is infinite."""
    match = re.fullmatch(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})", time_limit or "")
    if not match:
        return math.inf
    numbers = [int(number) for number in match["clock"].split(":")]
    starts_with_hours = match["days"] is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = 86400 * int(match["days"] or 0)
    seconds += sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return seconds or math.inf


def _job_name(job: Job) -> str:
    if job.config.slurm.job_name:
        return job.config.slurm.job_name
    if job.number is None:
        return job.config.algo.name
    return f"{job.config.algo.name}-{job.number}"


def _memory(job: Job) -> tuple[str, str | None]:
    """Return the option that asks for memory, and its value. Of the two keys, one on the command line wins."""
    slurm = job.config.slurm
    if slurm.mem and slurm.mem_per_cpu and {"slurm.mem", "slurm.mem_per_cpu"} <= set(job.given):
        raise ConfigError("slurm.mem and slurm.mem_per_cpu exclude each other. Give one of them.")
    if slurm.mem_per_cpu and (not slurm.mem or "slurm.mem_per_cpu" in job.given):
        return "mem-per-cpu", slurm.mem_per_cpu
    return "mem", slurm.mem


def _extra_directives(job: Job) -> dict[str, str]:
    """Return slurm.directives under sbatch's own names."""
    extra = {}
    for key, value in job.config.slurm.directives.items():
        name = key.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise ConfigError(f"slurm.directives.{name} is not a long option of sbatch, such as `constraint`.")
        if any(reserved.startswith(name) for reserved in _RESERVED):  # sbatch takes abbreviations.
            raise ConfigError(
                f"slurm.directives.{name} is the launcher's to set, or would keep it from following the job."
            )
        extra[name] = value.lower() if value in ("True", "False") else value
    return extra


def _gres(job: Job, extra: dict[str, str]) -> str | None:
    """Return slurm.gres, or by default the profile's devices, unless an extra directive asks for GPUs."""
    gres = job.config.slurm.gres
    if gres:
        return None if gres == "none" else gres
    hw = job.config.hw
    if hw.gres and not any("gpus" in name for name in extra):
        return f"{hw.gres}:{hw.devices}"
    return None


def _cpus_per_task(job: Job, gres: str | None) -> int | None:
    """Return the CPUs of a node's one task, or None for the cluster's default."""
    if job.config.slurm.cpus_per_task:
        return job.config.slurm.cpus_per_task
    hw = job.config.hw
    devices = hw.devices
    count_in_gres = re.fullmatch(r".*:(\d+)", gres or "")
    if not devices and count_in_gres:
        devices = int(count_in_gres[1])
    if not devices and hw.vendor == "auto":
        return None
    cpus_per_device = 1 if hw.device == "cpu" else CPUS_PER_ACCELERATOR
    return (devices or 1) * cpus_per_device


def _warning_seconds(job: Job) -> int:
    """Return the time to save and to requeue in, but not so much that a short job would never train."""
    wanted = grace.seconds(job, may_ask_hub=True) + REQUEUE_SECONDS
    longest = MAX_WARNING_SHARE * limit_seconds(job.config.slurm.time)
    return math.ceil(min(wanted, longest, MAX_WARNING_SECONDS))


def _quote(value: str) -> str:
    """Quote a value for a directive. sbatch has its own quoting, and expands nothing."""
    if re.fullmatch(r"[\w%+,./:=@-]+", value):
        return value
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
