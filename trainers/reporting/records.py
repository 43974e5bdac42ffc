"""The records in a run's folder: metrics.jsonl, summary.json and rollouts/."""

import importlib.metadata
import json
import math
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainers import kernels
from trainers.devices import Device
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.history import read_history
from trainers.run import run_files
from trainers.run.run_files import write_atomically


class Records(Sink):
    """Keeps metrics.jsonl and summary.json."""

    def __init__(
        self,
        folder: Path,
        resumed: int | None,
        device: Device,
        measure_changes: Sequence[int] = (),
        fast_path: bool = False,
    ) -> None:
        """The metrics go on after step `resumed`. After each step of `measure_changes`, scores mean something else."""
        self._folder = folder
        self._metrics_path = folder / "metrics.jsonl"
        self._device = device
        self._fast_path = fast_path
        self._measure_changes = list(measure_changes)
        self.history: list[Metrics] = []
        if resumed is not None:
            self.history = [row for row in read_history(folder) if row["step"] <= resumed]
        write_atomically(self._metrics_path, "".join(map(_json_line, self.history)))
        self._write_summary("running")

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        row = {"step": step, **metrics}
        self.history.append(row)
        with self._metrics_path.open("a") as file:
            file.write(_json_line(row))

    def close(self, status: str) -> None:
        self._write_summary(status)

    def _write_summary(self, status: str) -> None:
        first = dict(self.history[0]) if self.history else {}
        last = dict(self.history[-1]) if self.history else {}
        first_step = first.pop("step", None)
        last_step = last.pop("step", 0)
        has_comparable_start = first_step == 0 and not self._measure_changes
        versions = {name: _version(name) for name in ("hydra-trainers", "torch", "transformers")}
        summary = {
            "status": status,
            "steps": last_step,
            "metrics": _with_nulls(last),
            "start": _with_nulls(first) if has_comparable_start else {},
            "measure_changes": self._measure_changes,
            "kernels": kernels.backend_name(self._device.torch_device),
            "fast_path": self._fast_path,
            "versions": {"python": platform.python_version(), **versions},
        }
        write_atomically(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")


def write_rollouts(folder: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    """Write a step's samples into rollouts/, one on each line."""
    path = run_files.responses_file(folder, run_files.ROLLOUTS, step)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(_json_line, records))


def _json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(_with_nulls(record), ensure_ascii=False) + "\n"


def _with_nulls(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record with None for each NaN and infinity, which JSON lacks."""
    result = dict(record)
    for name, value in record.items():
        if isinstance(value, float) and not math.isfinite(value):
            result[name] = None
    return result


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # This is a checkout that was never installed.
        return None
