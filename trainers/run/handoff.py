"""What passes between a node and its workers, in a temporary folder: the job goes down, and failures come up."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from trainers.config.errors import ConfigError, Crash, RunError
from trainers.config.schema import Config
from trainers.config.secrets.redaction import reveal
from trainers.config.secrets.scrubbing import scrub
from trainers.config.stored import from_dict, to_dict
from trainers.run.run_files import write_atomically


@dataclass(frozen=True)
class Failure:
    """An error, in a form that can be written to a file or sent to another node."""

    message: str
    exit_status: int
    time: float
    is_crash: bool = False
    is_secondary: bool = False  # It only follows from another rank's failure, as when a connection breaks.

    @classmethod
    def of(cls, error: RunError, is_secondary: bool = False) -> "Failure":
        return cls(
            message=scrub(str(error)),
            exit_status=error.exit_status,
            time=time.time(),
            is_crash=isinstance(error, Crash),
            is_secondary=is_secondary,
        )

    def error(self) -> RunError:
        """Return the error to raise in the process that has received this."""
        if self.exit_status == ConfigError.exit_status:
            return ConfigError(self.message)
        if self.is_crash:
            return Crash(self.message)
        return RunError(self.message)


@dataclass(frozen=True)
class Mailbox:
    """The folder that a node shares with the workers of one start."""

    path: Path

    def write_job(self, config: Config, notes: dict[str, str]) -> None:
        """Leave the config for the workers, with `notes`, which are lines for the plan by their labels."""
        (self.path / "job.json").write_text(json.dumps({"config": to_dict(config), "notes": notes}))

    def read_job(self) -> tuple[Config, dict[str, str]]:
        job = json.loads((self.path / "job.json").read_text())
        return from_dict(reveal(job["config"])), job["notes"]

    def register_worker(self, rank: int) -> None:
        self._worker_file(rank).touch()

    def unregister_worker(self, rank: int) -> None:
        """Record that this worker ends by itself. One that is gone without this has been killed."""
        self._worker_file(rank).unlink(missing_ok=True)

    def registered_workers(self) -> dict[int, int]:
        """Return the workers' process ids by their ranks."""
        pids = {}
        for path in self.path.glob("worker-*"):
            _, rank, pid = path.name.split("-")
            pids[int(rank)] = int(pid)
        return pids

    def note_progress(self) -> None:
        (self.path / "progress").touch()

    def last_progress(self) -> int:
        """Return a number that changes whenever a worker notes progress."""
        path = self.path / "progress"
        return path.stat().st_mtime_ns if path.exists() else 0

    def post(self, rank: int, failure: Failure) -> None:
        write_atomically(self.path / f"error-{rank}.json", json.dumps(asdict(failure)))

    def collect(self) -> list[Failure]:
        """Return the failures that were posted since the last call."""
        paths = list(self.path.glob("error-*.json"))
        failures = [Failure(**json.loads(path.read_text())) for path in paths]
        for path in paths:
            path.unlink()
        return failures

    def _worker_file(self, rank: int) -> Path:
        return self.path / f"worker-{rank}-{os.getpid()}"
