"""Calls to Slurm's commands, and what they tell of a job."""

import os
import re
import subprocess
from pathlib import Path

from trainers.config.errors import ConfigError

_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT", "PREEMPTED",
}  # fmt: skip
# A user's defaults for these commands would hide our job, spare it from scancel, or keep us from following it.
_USERS_DEFAULTS = re.compile(r"(SQUEUE|SCANCEL|SCONTROL)_.*|SBATCH_(WAIT|ARRAY_INX)")


def call(*argv: str, cwd: Path | None = None, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, without the user's defaults for it, and capture its output."""
    env = {name: value for name, value in (env or os.environ).items() if not _USERS_DEFAULTS.fullmatch(name)}
    try:
        return subprocess.run(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
        )
    except FileNotFoundError:
        raise ConfigError(f"{argv[0]} is not on PATH. Run this on a Slurm login node, or add dry_run=true.") from None


def state_of(job_id: str) -> str | None:
    """Return the job's state and its reason, or None once it has ended. A controller that is silent ends no job."""
    result = _squeue(job_id, "%T %r")
    if result.returncode:
        return None if "Invalid job id" in result.stderr else "UNKNOWN"
    state = result.stdout.strip()
    if not state or state.split()[0] in _ENDED:
        return None
    return state


def is_using(job_id: str, folder: Path) -> bool:
    """Return whether the job is alive and was submitted from the folder. In doubt, it is.

    A folder that was copied, perhaps from another cluster, brings the id of a job that is not its own.
    """
    state = state_of(job_id)
    if state is None:
        return False
    workdir = _squeue(job_id, "%Z").stdout.removesuffix("\n")
    if state == "UNKNOWN" or not workdir:
        return True
    return Path(workdir).resolve() == folder.resolve()


def has_completed(job_id: str) -> bool:
    return "COMPLETED" in _squeue(job_id, "%T").stdout


def time_limit(job_id: str) -> str:
    """Return the job's time limit as Slurm writes it."""
    return _squeue(job_id, "%l").stdout.strip()


def restart_count(job_id: str) -> int:
    """Return how often the job has been queued again, or 0 if the controller does not say."""
    count = call("squeue", "--noheader", "--Format=RestartCnt", f"--jobs={job_id}").stdout.strip()
    return int(count) if count.isdigit() else 0


def _squeue(job_id: str, fields: str) -> subprocess.CompletedProcess[str]:
    return call("squeue", "--noheader", "--states=all", f"--format={fields}", f"--jobs={job_id}")
