"""report.html, for a run as it goes on or for a sweep.

`python -m trainers.reporting.report FOLDER` draws it for a run whose first rank could not.
"""

import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.curves import charts_of
from trainers.reporting.page import write_page
from trainers.reporting.run_page import run_content
from trainers.reporting.run_view import RunView
from trainers.reporting.samples import store_samples, stored_samples
from trainers.run import run_folder

log = logging.getLogger(__name__)

MIN_PAUSE_SECONDS = 10.0  # between two drawings
PAUSE_PER_SECOND_DRAWN = 500  # So drawing takes a bounded share of the run's time, however long its history is.


class Report(Sink):
    """Rewrites the report as the run goes on, and when it ends, however it does."""

    def __init__(self, folder: Path, history: Sequence[Metrics], resumed: int | None) -> None:
        """`history` has the rows of the metrics, and gains each step's before this sink hears of that."""
        self._folder = folder
        self._history = history
        self._samples = {}  # of the first step that has any, and of the last
        if resumed is not None:
            self._samples = {step: examples for step, examples in stored_samples(folder).items() if step <= resumed}
        self._has_drawn = False
        self._has_news = True
        self._next_drawing = 0.0

    def progress(self, what: str, done: int, total: int) -> None:
        self._draw_if_due()  # The step before may have ended during a pause, and this one may take long.

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        if not examples:
            return
        if len(self._samples) == 2:
            self._samples.popitem()
        self._samples[step] = examples

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        self._has_news = True
        self._draw_if_due()

    def close(self, status: str) -> None:
        # A finished run that is started again keeps its report.
        if status == "finished" and not self._has_drawn and self._is_up_to_date():
            return
        self._draw()

    def _draw_if_due(self) -> None:
        start = time.monotonic()
        if not self._has_news or start < self._next_drawing:
            return
        try:
            self._draw()
        except OSError as error:  # Training goes on without it.
            log.warning(f"report.html could not be rewritten ({error.strerror}).")
        end = time.monotonic()
        self._has_news = False
        self._next_drawing = end + max(MIN_PAUSE_SECONDS, PAUSE_PER_SECOND_DRAWN * (end - start))

    def _draw(self) -> None:
        if not self._has_drawn and (self._folder / "final").exists():  # That report is the exported model's.
            run_folder.set_aside(self._folder, "report", [self._folder / "report.html"])
        self._has_drawn = True
        store_samples(self._folder, self._samples)
        write_run(self._folder, self._history)

    def _is_up_to_date(self) -> bool:
        report = self._folder / "report.html"
        config = self._folder / "config.yaml"
        return report.exists() and report.stat().st_mtime_ns > config.stat().st_mtime_ns


def write_run(folder: Path, rows: Sequence[Metrics] | None = None) -> None:
    """Draw a run from its folder."""
    run = RunView.read(folder, rows)
    if not run:
        return
    content = run_content(run)
    quotes_rows = content["samples"] or content["turns"]
    sources = run.quoting_folders() if quotes_rows else []
    write_page(folder / "report.html", "run", sources, is_live=run.status == "running", **content)


def write_sweep(folder: Path, table: Sequence[Sequence[str]]) -> Path:
    """Draw a sweep, and return the file. `table` has a header, and then a row for each job, with its number second."""
    jobs = [RunView.read(folder / row[1]) for row in table[1:]]
    path = folder / "report.html"
    write_page(path, "sweep", title=folder.name, table=table, charts=charts_of(jobs))
    return path


if __name__ == "__main__":
    write_run(Path(sys.argv[1]))
