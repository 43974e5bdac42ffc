"""Questions and orders to Slurm's controller."""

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
    env = {name: value for name, value in (env or os.environ).items() if not _USERS_DEFAULTS.fullmatch(name)}
    try:
        return subprocess.run(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
        )
    except FileNotFoundError:
        raise ConfigError(f"{argv[0]} is not on PATH. Run this on a Slurm login node, or add dry_run=true.") from None


def state_of(job_id: str) -> str | None:
    """With its reason, or None once the job has ended. A controller that does not answer ends no job."""
    answer = _squeue(job_id, "%T %r")
    if answer.returncode:
        return None if "Invalid job id" in answer.stderr else "UNKNOWN"
    state = answer.stdout.strip()
    return state if state and state.split()[0] not in _ENDED else None


def is_using(job_id: str, folder: Path) -> bool:
    """A folder that was copied, perhaps from another cluster, brings the id of a job that is not its own."""
    if not (state := state_of(job_id)):
        return False
    place = _squeue(job_id, "%Z").stdout.removesuffix("\n")
    return state == "UNKNOWN" or not place or Path(place).resolve() == folder.resolve()  # in doubt, it is


def has_completed(job_id: str) -> bool:
    return "COMPLETED" in _squeue(job_id, "%T").stdout


def time_limit(job_id: str) -> str:
    """Return it as Slurm writes it."""
    return _squeue(job_id, "%l").stdout.strip()


def _squeue(job_id: str, fields: str) -> subprocess.CompletedProcess[str]:
    return call("squeue", "--noheader", "--states=all", f"--format={fields}", f"--jobs={job_id}")
