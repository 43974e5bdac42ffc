"""A run's status and report, where its first rank cannot write them: before it starts, and once it is killed."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from launchers.node.folder import is_claimed
from trainers.run import run_files

REPORT_SECONDS = 15


def close(folder: Path, status: str) -> dict[str, Any]:
    """The run's summary. It gets `status` if its first rank has not said how it ended."""
    summary = _summary(folder)
    if summary.get("status_before_queue") == "finished":  # The job never began, so the run is as it was.
        write(folder, "finished")
    elif summary.get("status") in ("queued", "running"):
        write(folder, status)
    _draw_missing_report(folder)
    return _summary(folder)


def close_from_outside(folder: Path, status: str) -> None:
    """For a process without the folder's lock. Whichever run has that will say how it ends."""
    if not is_claimed(folder):
        close(folder, status)


def write(folder: Path, status: str) -> None:
    """If an earlier start has left a summary."""
    if summary := _summary(folder):
        before = summary.pop("status_before_queue", summary["status"])
        if status == "queued":
            summary["status_before_queue"] = before
        with contextlib.suppress(OSError):
            run_files.write_atomically(
                folder / "summary.json", json.dumps(summary | {"status": status}, indent=2) + "\n"
            )


def _draw_missing_report(folder: Path) -> None:
    """Draw it if the metrics are newer. The run's own failure is what counts, so one here is only logged."""
    metrics, report = folder / "metrics.jsonl", folder / "report.html"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if not metrics.is_file() or (report.exists() and report.stat().st_mtime_ns >= metrics.stat().st_mtime_ns):
            return
        argv = [sys.executable, "-m", "trainers.reporting.report", str(folder)]
        with run_files.rank_log(folder, 0).open("a") as log:
            subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=REPORT_SECONDS)


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}
