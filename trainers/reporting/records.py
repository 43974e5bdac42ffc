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
from trainers.config import inputs
from trainers.config.blend import weighted_names
from trainers.config.schema import Config
from trainers.config.secrets.permissions import restrict
from trainers.config.secrets.redaction import is_marked
from trainers.config.stored import flatten, to_dict
from trainers.devices import Device
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.history import read_history
from trainers.run import changes, run_folder
from trainers.run.run_files import write_atomically

log = logging.getLogger(__name__)

_BUILT_IN = ("trainers.", "launchers.")


class Records(Sink):
    def __init__(self, folder: Path, resumed: int | None, device: Device, measure_changes: Sequence[int] = ()) -> None:
        """The metrics go on after step `resumed`. After each step of `measure_changes`, scores mean something else."""
        self._device, self._measure_changes = device, list(measure_changes)
        self._folder, self._path = folder, folder / "metrics.jsonl"
        self.history = [] if resumed is None else [row for row in read_history(folder) if row["step"] <= resumed]
        write_atomically(self._path, "".join(map(_line, self.history)))
        self._summarize("running")

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        self.history.append({"step": step, **metrics})
        with self._path.open("a") as file:
            file.write(_line(self.history[-1]))

    def close(self, status: str) -> None:
        self._summarize(status)

    def _summarize(self, status: str) -> None:
        first, last = (dict(self.history[index]) if self.history else {} for index in (0, -1))
        versions = {name: _version(name) for name in ("hydra-trainers", "torch", "transformers")}
        summary = {
            "status": status,
            "steps": last.pop("step", 0),
            "metrics": _finite(last),
            "start": _finite(first) if first.pop("step", None) == 0 and not self._measure_changes else {},
            "measure_changes": self._measure_changes,
            "kernels": kernels.backend_name(self._device.torch_device),
            "versions": {"python": platform.python_version(), **versions},
        }
        write_atomically(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")


def write_config(config: Config) -> None:
    """Write config.yaml. One that says something else is kept."""
    path, text = config.folder / "config.yaml", yaml.safe_dump(to_dict(config), sort_keys=False)
    if path.exists() and path.read_bytes() != text.encode():
        run_folder.set_aside(config.folder, "config", [path])
    write_atomically(path, text)


def show_changes(config: Config, since_checkpoint: Sequence[str]) -> None:
    """Tell how a resume differs from the last start. Only `since_checkpoint` knows of files that were edited."""
    was, now = dict(flatten(run_folder.stored_config(config.folder))), dict(flatten(to_dict(config)))
    if not was:
        return
    # A key that a later release has added is no change, and the name of a built-in part says what its class does.
    keys = [
        key
        for key in now
        if changes.differ(was.get(key, now[key]), now[key]) and not str(now[key]).startswith(_BUILT_IN)
    ]
    keys += [key for key in since_checkpoint if key not in keys]
    if keys:
        log.info(f"Changed since the last start: {changes.describe(keys, was, now)}.")
    variables = [key for key in was if key not in now and is_marked(was[key]) and key.startswith("hw.")]
    if missing := [key for key in variables if key.rpartition(".")[2] not in os.environ]:
        log.warning(f"The last start had a hidden value for {', '.join(missing)}. If it is needed, type it again.")


def keep_steps_taken_again(folder: Path, resumed: int) -> None:
    """Set aside what the last start recorded after the checkpoint of step `resumed`."""
    reached = max((int(row["step"]) for row in read_history(folder)), default=0)
    if reached <= resumed:
        return
    dumps = [folder / "rollouts" / f"step-{step}.jsonl" for step in range(resumed + 1, reached + 1)]
    place = run_folder.set_aside(folder, f"steps-{resumed + 1}-{reached}", dumps)
    place.mkdir(parents=True, exist_ok=True)
    if (place / "rollouts").exists():
        restrict(place / "rollouts", [folder / "rollouts"])
    shutil.copy(folder / "metrics.jsonl", place)
    log.info(f"The last start reached step {reached}. Those after step {resumed} are taken again.")


def restrict_rows(config: Config) -> None:
    """Make the folders that quote rows no more readable than the data's files. The report follows logs/."""
    data = config.data
    names = [name for split in ("train", "eval") for _, name in weighted_names(data, split)]
    sources = [file for name in names for file in inputs.files_of(name)] if data.source == "file" else []
    has_tables = config.logger.wandb and config.wandb.samples_every
    for name, quotes_rows in {"logs": True, "rollouts": config.rollout.dump, "wandb": has_tables}.items():
        if quotes_rows:
            (config.folder / name).mkdir(exist_ok=True)
            restrict(config.folder / name, sources)


def write_rollouts(folder: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    (folder / "rollouts").mkdir(exist_ok=True)
    with (folder / "rollouts" / f"step-{step}.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(_line, records))


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(_finite(record), ensure_ascii=False) + "\n"


def _finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return None
