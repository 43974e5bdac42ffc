"""The records in a run's folder: config.yaml, metrics.jsonl, summary.json and rollouts/."""

import importlib.metadata
import json
import logging
import math
import os
import platform
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainers import kernels
from trainers.config.blend import weighted_names
from trainers.config.eval_sets import named_sets
from trainers.config.files import files_of
from trainers.config.schema import Config, find_key
from trainers.config.secrets.permissions import restrict
from trainers.config.secrets.redaction import hide, is_marked
from trainers.config.stored import flatten, to_dict
from trainers.devices import Device
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.history import read_history
from trainers.reporting.resumes import record_resume
from trainers.run import changes, run_files, run_folder
from trainers.run.checkpoint_record import Record
from trainers.run.run_files import write_atomically

log = logging.getLogger(__name__)

_BUILT_IN_PREFIXES = ("trainers.", "launchers.")  # of the names of our own classes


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


def write_config(config: Config) -> None:
    """Write config.yaml. An earlier one that says something else is set aside."""
    path = config.folder / "config.yaml"
    text = yaml.safe_dump(to_dict(config), sort_keys=False)
    if path.exists() and path.read_bytes() != text.encode():
        run_folder.set_aside(config.folder, "config", [path])
    write_atomically(path, text)


def report_resume(config: Config, record: Record, since_checkpoint: Sequence[str]) -> None:
    """Tell how a start from the checkpoint with this record differs from the last one, and keep that for the report.

    Only `since_checkpoint` knows of files that were edited.
    """
    stored, _ = hide(run_folder.stored_config(config.folder))
    previous = dict(flatten(stored))
    current = dict(flatten(to_dict(config)))

    changed = []
    for key, value in current.items():
        # A key that a later release has added is no change, and the name of a built-in part says what its class does.
        if key in previous and changes.differ(previous[key], value) and not str(value).startswith(_BUILT_IN_PREFIXES):
            changed.append(key)
    if previous:
        changed += sorted(filter(_is_map_entry, previous.keys() ^ current.keys()))
    for key in since_checkpoint:
        if key not in changed:  # The last start has changed it too, and saved no checkpoint.
            changed.append(key)
            previous[key] = record["settings"].get(key)
    record_resume(config.folder, record["step"], changed, previous, current)
    if changed:
        log.info(f"Changed since the last start: {changes.describe(changed, previous, current)}.")

    lost_secrets = []
    for key, value in previous.items():
        variable = key.rpartition(".")[2]
        if key.startswith("hw.") and is_marked(value) and key not in current and variable not in os.environ:
            lost_secrets.append(key)
    if lost_secrets:
        log.warning(f"The last start had a hidden value for {', '.join(lost_secrets)}. If it is needed, type it again.")


def keep_steps_taken_again(folder: Path, resumed: int) -> None:
    """Set aside what the last start recorded after the checkpoint of step `resumed`."""
    reached = max((int(row["step"]) for row in read_history(folder)), default=0)
    if reached <= resumed:
        return
    steps = range(resumed + 1, reached + 1)
    dumps = [run_files.responses_file(folder, kind, step) for kind in run_files.RESPONSE_FOLDERS for step in steps]
    archive = run_folder.set_aside(folder, f"steps-{resumed + 1}-{reached}", dumps)
    archive.mkdir(parents=True, exist_ok=True)
    for kind in run_files.RESPONSE_FOLDERS:
        if (archive / kind).exists():
            restrict(archive / kind, [folder / kind])
    shutil.copy(folder / "metrics.jsonl", archive)
    log.info(f"The last start reached step {reached}. Those after step {resumed} are taken again.")


def restrict_rows(config: Config) -> None:
    """Make the folders that quote rows no more readable than the data's files. The report follows logs/."""
    sources = []
    for data in (config.data, *named_sets(config)):
        if data.source == "file":
            for _, name in weighted_names(data, "train") + weighted_names(data, "eval"):
                sources += files_of(name)

    folders = ["logs"]
    if config.algo.needs.sampler and config.has_held_out:
        folders.append(run_files.HELD_OUT)
    if config.rollout.dump:
        folders.append(run_files.ROLLOUTS)
    if config.logger.wandb and config.wandb.samples_every:
        folders.append("wandb")
    for folder in folders:
        (config.folder / folder).mkdir(exist_ok=True)
        restrict(config.folder / folder, sources)


def write_rollouts(folder: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    """Write a step's samples into rollouts/, one on each line."""
    path = run_files.responses_file(folder, run_files.ROLLOUTS, step)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(_json_line, records))


def _is_map_entry(key: str) -> bool:
    declared = find_key(key)
    return bool(declared and declared.is_map)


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
