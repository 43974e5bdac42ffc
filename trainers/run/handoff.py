"""What passes between a node and its workers, in a temporary folder: the job down, and errors up."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from trainers.config.errors import ConfigError, Crash, RunError
from trainers.config.hidden import reveal, scrub
from trainers.config.loading.compose import from_dict, to_dict
from trainers.config.schema import Config
from trainers.run.run_files import write_whole


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int
    time: float
    is_crash: bool = False
    is_echo: bool = False  # of another rank's failure, as when a connection breaks

    @classmethod
    def of(cls, error: RunError, is_echo: bool = False) -> "Failure":
        return cls(scrub(str(error)), error.exit_status, time.time(), isinstance(error, Crash), is_echo)

    def error(self) -> RunError:
        is_mistake = self.exit_status == ConfigError.exit_status
        return (ConfigError if is_mistake else Crash if self.is_crash else RunError)(self.message)


@dataclass(frozen=True)
class Mailbox:
    path: Path

    def write_job(self, config: Config, notes: dict[str, str]) -> None:
        """`notes` are lines for the plan, by their labels."""
        (self.path / "job.json").write_text(json.dumps({"config": to_dict(config), "notes": notes}))

    def read_job(self) -> tuple[Config, dict[str, str]]:
        job = json.loads((self.path / "job.json").read_text())
        return from_dict(reveal(job["config"])), job["notes"]

    def sign_in(self, rank: int) -> None:
        (self.path / f"worker-{rank}-{os.getpid()}").touch()

    def sign_out(self, rank: int) -> None:
        """A worker that is gone without this has been killed."""
        (self.path / f"worker-{rank}-{os.getpid()}").unlink(missing_ok=True)

    def signed_in(self) -> dict[int, int]:
        """Process ids by rank."""
        return {int(rank): int(pid) for _, rank, pid in (path.name.split("-") for path in self.path.glob("worker-*"))}

    def note_progress(self) -> None:
        (self.path / "progress").touch()

    def last_progress(self) -> int:
        """Return a number that changes whenever a worker notes progress."""
        path = self.path / "progress"
        return path.stat().st_mtime_ns if path.exists() else 0

    def post(self, rank: int, failure: Failure) -> None:
        write_whole(self.path / f"error-{rank}.json", json.dumps(asdict(failure)))

    def collect(self) -> list[Failure]:
        """The failures posted since the last call."""
        paths = list(self.path.glob("error-*.json"))
        failures = [Failure(**json.loads(path.read_text())) for path in paths]
        for path in paths:
            path.unlink()
        return failures
