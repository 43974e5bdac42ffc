"""The batch script."""

import math
import re

from launchers import shell
from launchers.control import grace
from launchers.job import Job
from trainers.config import hidden
from trainers.config.errors import ConfigError
from trainers.config.loading.compose import secrets_of
from trainers.run import run_files

CPUS_PER_DEVICE = 4
REQUEUE_SECONDS = 30
LOG = "logs/slurm.log"
_USE = "# To submit this again by hand, do so from the run's folder. It reads its keys from logs/job.json."
_RESOURCES = ("partition", "nodes", "cpus-per-task", "gres", "mem", "mem-per-cpu", "time")
# The launcher depends on its own values for these.
_RESERVED = {
    "nodes", "ntasks", "ntasks-per-node", "output", "error", "open-mode", "chdir", "export", "wrap", "array", "wait",
    "signal", "test-only", "clusters",
}  # fmt: skip


def script(job: Job, srun: list[str]) -> str:
    """To be submitted from the run's folder, so that no path of the user's is in a directive."""
    job_file = shell.quote(str(run_files.logs_dir(job.folder) / "job.json"))
    arguments = f'-m launchers.allocation {job_file} "$unsourced" {shell.join(srun)}'
    ignore = "trap '' USR1  # the warning of the time limit, until Python can take it"
    keep = "exec {unsourced}< <(env -0)  # for srun, since each node sources the set-up scripts itself"
    secrets = [secret for _, secret in secrets_of(job.config)]
    lines = []
    for name, value in directives(job).items():  # `options` has the true values, which beat these.
        suffix = "" if value == "true" else "=" + _word(hidden.HIDDEN if value in secrets else value)
        lines.append(f"#SBATCH --{name}{suffix}")
    return "\n".join(["#!/bin/bash", *lines, "", _USE, ignore, keep, *shell.boot(job, arguments, job.folder), ""])


def directives(job: Job) -> dict[str, str]:
    slurm, hw = job.config.slurm, job.config.hw
    if slurm.mem and slurm.mem_per_cpu and not {"slurm.mem", "slurm.mem_per_cpu"} - set(job.given):
        raise ConfigError("slurm.mem and slurm.mem_per_cpu exclude each other. Give one of them.")
    is_per_cpu = slurm.mem_per_cpu and (not slurm.mem or "slurm.mem_per_cpu" in job.given)
    further = {name.lstrip("-").replace("_", "-"): value for name, value in slurm.directives.items()}
    further = {name: value.lower() if value in ("True", "False") else value for name, value in further.items()}
    gres = slurm.gres or (
        f"{hw.gres}:{hw.devices}" if hw.gres and not any("gpus" in name for name in further) else None
    )
    asked = re.fullmatch(r".*:(\d+)", gres or "")
    devices = hw.devices or (int(asked[1]) if asked else None)
    values = {
        "job-name": slurm.job_name or job.config.algo.name + ("" if job.number is None else f"-{job.number}"),
        "nodes": job.config.launcher.nodes or 1,
        "ntasks-per-node": 1,
        "cpus-per-task": slurm.cpus_per_task or (devices or 1) * (1 if hw.device == "cpu" else CPUS_PER_DEVICE),
        "gres": None if gres == "none" else gres,
        "mem-per-cpu" if is_per_cpu else "mem": slurm.mem_per_cpu if is_per_cpu else slurm.mem,
        **{key: getattr(slurm, key) for key in ("time", "partition", "account", "qos")},
        "output": LOG,
        "open-mode": "append",
        "export": "ALL",
        "requeue" if slurm.requeue else "no-requeue": "true",
        "signal": f"B:USR1@{_warning_seconds(job)}" if slurm.requeue else None,
    }
    if hw.vendor == "auto" and not (slurm.cpus_per_task or devices):
        del values["cpus-per-task"]  # the cluster's default
    for name in further:
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise ConfigError(f"slurm.directives.{name} is not a long option of sbatch, such as `constraint`.")
        if any(reserved.startswith(name) for reserved in _RESERVED):  # sbatch takes abbreviations
            raise ConfigError(
                f"slurm.directives.{name} is the launcher's to set, or would keep it from following the job."
            )
    found = {name: str(value) for name, value in (values | further).items() if value not in (None, "false")}
    for name, value in found.items():
        if not value.isprintable():
            raise ConfigError(f"The value of Slurm's --{name} has a line break or a control character. Take it out.")
    return found


def request(job: Job) -> str:
    """For a message."""
    asked = ", ".join(f"{name}={value}" for name, value in directives(job).items() if name in _RESOURCES)
    return f"It asks for {asked}, which launcher.nodes and the `slurm` keys set."


def options(job: Job) -> list[str]:
    """The directives again, for sbatch's command line. In the script, SBATCH_ variables would beat them."""
    # Slurm reads a `%` in any part of the path as a pattern, unless a backslash is there too.
    path = str(job.folder / LOG)
    output = path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
    return [
        f"--{name}" + ("" if value == "true" else f"={value}")
        for name, value in (directives(job) | {"output": output}).items()
    ]


def _warning_seconds(job: Job) -> int:
    """Return the time to save and to requeue in, but not so much that a short job would never train."""
    wanted = grace.seconds(job, may_ask_hub=True) + REQUEUE_SECONDS
    return math.ceil(min(wanted, limit_seconds(job.config.slurm.time) / 4, 65535))


def limit_seconds(time_limit: str | None) -> float:
    """Read a time limit as Slurm writes it. No limit, or an unknown one, is infinite."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time_limit or "")
    if not match:
        return math.inf
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or math.inf


def _word(value: str) -> str:
    """sbatch has its own quoting, and expands nothing."""
    return value if re.fullmatch(r"[\w%+,./:=@-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
