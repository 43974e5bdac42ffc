"""What passes between a launcher and its workers: the job down, the first error up, and a shared end."""

import ctypes
import json
import signal
import sys
import time
from pathlib import Path

from trainers.config.compose import from_dict, to_dict
from trainers.config.schema import Config

_PR_SET_PDEATHSIG = 1


def logs_dir(folder: Path) -> Path:
    return folder / "logs"


def rank_log(folder: Path, rank: int) -> Path:
    return logs_dir(folder) / f"rank-{rank}.log"


def write_job(folder: Path, config: Config, variables: list[str]) -> None:
    """`variables` are the environment variables that set keys, for the plan to name."""
    for stale in logs_dir(folder).glob("error-*.json"):
        stale.unlink()
    (logs_dir(folder) / "job.json").write_text(json.dumps({"config": to_dict(config), "variables": variables}))


def read_job(folder: Path) -> tuple[Config, list[str]]:
    job = json.loads((logs_dir(folder) / "job.json").read_text())
    return from_dict(job["config"]), job["variables"]


def write_error(folder: Path, rank: int, message: str, exit_status: int) -> None:
    # Renamed into place, because torchrun may kill this rank at any moment once another has failed.
    partial = logs_dir(folder) / f"error-{rank}.partial"
    partial.write_text(json.dumps([time.time(), message, exit_status]))
    partial.replace(partial.with_suffix(".json"))


def first_error(folder: Path) -> tuple[str, int] | None:
    """The earliest error's message and exit status. Later ones are usually its echo on other ranks."""
    errors = sorted(json.loads(path.read_text()) for path in logs_dir(folder).glob("error-*.json"))
    return (errors[0][1], errors[0][2]) if errors else None


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux end this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by))
