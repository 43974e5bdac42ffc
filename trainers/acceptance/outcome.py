"""What a part of the acceptance run is given, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainers.config.schema import Config

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass(frozen=True)
class Machine:
    config: Config  # Its `hw` has been fitted to this machine.
    words: list[str]  # the user's settings, for the commands that a part starts
    folder: Path  # for the part's own files

    @property
    def ranks(self) -> int:
        """Return how many ranks train together: one for each device, and at least two on a CPU."""
        devices = self.config.hw.devices or 1
        return max(2, devices) if self.config.hw.device == "cpu" else devices


@dataclass(frozen=True)
class Outcome:
    status: str
    summary: str  # what was found, or why the part failed or was skipped
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def passed_if(cls, condition: bool, summary: str, **figures: Any) -> "Outcome":
        return cls(PASSED if condition else FAILED, summary, figures)


def outcome_file(folder: Path) -> Path:
    return folder / "outcome.json"


def log_file(folder: Path) -> Path:
    return folder / "part.log"
