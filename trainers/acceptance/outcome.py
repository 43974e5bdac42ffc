"""What a part of the acceptance run is given, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainers.config.schema import Config

PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"


@dataclass(frozen=True)
class Machine:
    """The machine under test, as one part sees it."""

    config: Config  # Its `hw` has been fitted to this machine.
    arguments: list[str]  # The user's, for the commands that a part starts.
    folder: Path  # For the part's own files.

    @property
    def ranks(self) -> int:
        """Return how many ranks train together: one for each device, and at least two on a CPU."""
        devices = self.config.hw.devices or 1
        return max(2, devices) if self.config.hw.device == "cpu" else devices


@dataclass(frozen=True)
class Outcome:
    """The result of one part, as acceptance.json has it."""

    status: str
    summary: str  # What was found, or why the part failed or was skipped.
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def passed_if(cls, condition: bool, summary: str, **figures: Any) -> "Outcome":
        return cls(PASSED if condition else FAILED, summary, figures)


def outcome_file(folder: Path) -> Path:
    return folder / "outcome.json"


def log_file(folder: Path) -> Path:
    return folder / "part.log"
