"""A run as its folder has it, finished or not, and from any release."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.secrets import redaction
from trainers.reporting.base import Metrics
from trainers.reporting.history import comparable, read_history
from trainers.reporting.resumes import Resume, read_resumes
from trainers.run import run_files, run_folder


@dataclass(frozen=True)
class RunView:
    """All that a page shows of one run."""

    folder: Path
    config: dict[str, Any]  # It is fit to be shown to other people.
    status: str
    rows: Sequence[Metrics]
    measure_changes: Sequence[int]  # After these steps, scores measure something else.
    resumes: Sequence[Resume]

    @classmethod
    def read(cls, folder: Path, rows: Sequence[Metrics] | None = None) -> "RunView | None":
        """Return the run, or None if the folder has none. A caller that has the rows of its metrics may give them."""
        config = run_folder.stored_config(folder)
        if not config:
            return None
        summary = run_folder.stored_summary(folder)
        return cls(
            folder,
            config=redaction.shareable(config),
            status=summary.get("status", "not started"),
            rows=read_history(folder) if rows is None else rows,
            measure_changes=summary.get("measure_changes", []),
            resumes=read_resumes(folder),
        )

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def set_names(self) -> set[str]:
        """The names in eval.sets."""
        return set(self.config.get("eval", {}).get("sets", {}))

    @property
    def comparable_rows(self) -> list[Metrics]:
        """The rows since the scores last changed their meaning."""
        return comparable(self.rows, self.measure_changes)

    def evaluations(self) -> list[Metrics]:
        """Return those of the comparable rows that have an evaluation."""
        return [row for row in self.comparable_rows if any(name.startswith("eval/") for name in row)]

    def steps_with_responses(self) -> list[int]:
        """Return the steps of the comparable evaluations whose responses are saved."""
        steps = [int(row["step"]) for row in self.evaluations()]
        saved = set(run_files.steps_with_responses(self.folder, run_files.HELD_OUT))
        return [step for step in steps if step in saved]

    def quoting_folders(self) -> list[Path]:
        """Return the folders that quote rows. A page that does so too must be no more readable than they are."""
        folders = [run_files.logs_dir(self.folder), self.folder / run_files.HELD_OUT]
        return [folder for folder in folders if folder.exists()]
