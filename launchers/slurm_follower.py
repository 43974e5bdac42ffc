"""Follows a submitted Slurm job from the login node: shows its log and its state, and finds how it has ended."""

import contextlib
import json
import re
import time
from pathlib import Path

from launchers import allocation, sbatch, shell, slurm_controller
from launchers.base import Launcher, Summary, interrupted
from launchers.node import status
from trainers.config.errors import ConfigError, RunError
from trainers.run.handoff import Failure

FILE_POLL_SECONDS = 0.2
MAX_QUERY_SECONDS = 30  # The pause between two questions to the controller grows to this.
NFS_SECONDS = 65  # For so long, a client may show a folder as it was.
_MAY_NEVER_START = re.compile(r"Partition(Config|\w+Limit)|PerJob|BadConstraints")  # Among the reasons to be pending.


class SlurmFollower:
    """It is made before the submission, so that it knows where the new job's part of the log begins."""

    def __init__(self, launcher: Launcher) -> None:
        self._job = launcher.job
        self._say = launcher.say
        self._log = self._job.folder / sbatch.LOG
        self._log_position = self._log.stat().st_size if self._log.exists() else 0
        self._errors: list[str] = []  # Those of the log are held back, to be shown once, and last.
        self._shown_state: str | None = None

    def follow(self, job_id: str) -> Summary:
        """Wait for the job to end, and return its summary. Raise RunError if it fails."""
        outcome_file = allocation.outcome_file(self._job, job_id)
        self._wait_for_end(job_id, outcome_file)
        self._show_new_lines()
        if not outcome_file.exists():
            status.close_from_outside(self._job.folder, "failed")
            raise self._error_without_outcome(job_id)
        outcome = json.loads(outcome_file.read_text())
        if outcome["failure"]:
            raise Failure(**outcome["failure"]).error()
        return outcome["summary"]

    def _wait_for_end(self, job_id: str, outcome_file: Path) -> None:
        next_query = 0.0
        pause = 1.0
        while not _is_listed(outcome_file):
            if interrupted.wait(FILE_POLL_SECONDS):
                raise KeyboardInterrupt
            self._show_new_lines()
            if time.monotonic() <= next_query:
                continue
            state = slurm_controller.state_of(job_id)
            if state is None:
                seconds = NFS_SECONDS if slurm_controller.has_completed(job_id) else 1
                _wait_until_listed(outcome_file, seconds)
                return
            self._show_reason_to_wait(job_id, state)
            next_query = time.monotonic() + (1 if self._errors else pause)
            pause = min(1.5 * pause, MAX_QUERY_SECONDS)

    def _show_reason_to_wait(self, job_id: str, state: str) -> None:
        if state == self._shown_state or not state.startswith("PENDING") or state.endswith("None"):
            return
        self._shown_state = state
        reason = state.partition(" ")[2]
        line = f"Slurm job {job_id} is waiting: {reason}."
        if _MAY_NEVER_START.search(reason):
            line += f" It may never start. {sbatch.describe_request(self._job)}"
        self._say(line)

    def _show_new_lines(self) -> None:
        new = b""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:  # NFS needs a new open each time.
            file.seek(self._log_position)
            new = file.read()
        whole_lines = new[: new.rfind(b"\n") + 1]
        self._log_position += len(whole_lines)
        for line in whole_lines.decode(errors="replace").splitlines():
            if shell.ERROR in line:
                self._errors.append(line.partition(shell.ERROR)[2])
            else:
                self._say(line)

    def _error_without_outcome(self, job_id: str) -> RunError:
        if self._errors:  # They are the script's, from before Python started.
            return ConfigError(self._errors[0])
        ended = f"Slurm job {job_id} has ended without a result."
        if not self._log.exists():
            return RunError(f"{ended} It wrote no log: check that the nodes share {self._job.folder}.")
        if "No module named" in self._log.read_text(errors="replace")[-200:]:
            return ConfigError(f"{self._job.python} lacks a module on the nodes. Install hydra-trainers for it.")
        return RunError(f"{ended} See {self._log}.")


def _is_listed(path: Path) -> bool:
    """Return whether the file exists, by a listing of its folder, since NFS remembers that a name was missing."""
    return path.parent.is_dir() and path in path.parent.iterdir()


def _wait_until_listed(path: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not _is_listed(path) and time.monotonic() < deadline:
        time.sleep(0.5)
