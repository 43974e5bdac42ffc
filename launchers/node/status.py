"""Writes a run's status and report where rank 0 cannot: before it starts, and once it is killed."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from launchers.node.folder import is_claimed
from trainers.run import run_files
from trainers.run.run_folder import stored_summary

REPORT_SECONDS = 15


def close(folder: Path, status: str) -> dict[str, Any]:
    """Give the run `status` if rank 0 has not said how it ended, and return its summary."""
    summary = stored_summary(folder)
    if summary.get("status_before_queue") == "finished":  # The job never began, so the run is as it was.
        write(folder, "finished")
    elif summary.get("status") in ("queued", "running"):
        write(folder, status)
    _draw_missing_report(folder, has_new_status=summary.get("status") == "running")
    return stored_summary(folder)


def close_from_outside(folder: Path, status: str) -> None:
    """Close the run from a process without the folder's lock, unless another has that and will say how it ends."""
    if not is_claimed(folder):
        close(folder, status)


def write(folder: Path, status: str) -> None:
    """Set the status in the run's summary, if an earlier start has left one."""
    summary = stored_summary(folder)
    if not summary:
        return
    before = summary.pop("status_before_queue", summary["status"])
    if status == "queued":
        summary["status_before_queue"] = before
    summary["status"] = status
    with contextlib.suppress(OSError):
        run_files.write_atomically(folder / "summary.json", json.dumps(summary, indent=2) + "\n")


def _draw_missing_report(folder: Path, has_new_status: bool) -> None:
    """Draw the report if it is out of date. The run's own failure is what counts, so one here is only logged."""
    metrics = folder / "metrics.jsonl"
    report = folder / "report.html"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if not metrics.is_file():
            return
        if not has_new_status and report.exists() and report.stat().st_mtime_ns >= metrics.stat().st_mtime_ns:
            return
        argv = [sys.executable, "-m", "trainers.reporting.report", str(folder)]
        with run_files.rank_log(folder, 0).open("a") as log:
            subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=REPORT_SECONDS)
