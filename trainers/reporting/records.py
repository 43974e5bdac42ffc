"""The records in a run's folder: config.yaml, metrics.jsonl, summary.json and rollouts/."""

import importlib.metadata
import json
import logging
import math
import platform
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from trainers import kernels
from trainers.config.compose import to_dict
from trainers.config.run_files import write_whole
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.reporting.base import Example, Metrics, Sink

log = logging.getLogger(__name__)


class Records(Sink):
    def __init__(self, folder: Path, resumed: int | None, device: Device) -> None:
        """Drops what an earlier attempt logged after the checkpoint of step `resumed`."""
        self._device = device
        self._folder, self._path = folder, folder / "metrics.jsonl"
        self.history: list[Metrics] = []
        if resumed is not None and self._path.exists():
            whole_lines = self._path.read_text().split("\n")[:-1]
            rows = [row for row in map(_parse, whole_lines) if row]
            self.history = [row for row in rows if row["step"] <= resumed]
            if rows and rows[-1]["step"] > resumed:
                log.info(f"The last start reached step {rows[-1]['step']}. Those after step {resumed} are taken again.")
        write_whole(self._path, "".join(map(_line, self.history)))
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
            "start": _finite(first) if first.pop("step", None) == 0 else {},
            "kernels": kernels.form_name(self._device.place),
            "versions": {"python": platform.python_version(), **versions},
        }
        write_whole(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")


def write_config(config: Config, is_resumed: bool) -> None:
    now, path = to_dict(config), config.folder / "config.yaml"
    if is_resumed and path.exists() and (changes := list(_changes(yaml.safe_load(path.read_text()), now))):
        log.info(f"Changed since the last start: {', '.join(changes)}.")
    path.write_text(yaml.safe_dump(now, sort_keys=False))


def _changes(was: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in (name for name in now if name in was):
            yield from _changes(was[name], now[name], f"{key}.{name}".lstrip("."))
    elif was != now and not key.endswith("._target_"):  # the part's name says the same
        yield key if len(values := f"{was} -> {now}") > 60 else f"{key} {values}"


def write_rollouts(folder: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    (folder / "rollouts").mkdir(exist_ok=True)
    with (folder / "rollouts" / f"step-{step}.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(_line, records))


def _parse(line: str) -> Metrics | None:
    try:
        return json.loads(line)
    except ValueError:  # the node went down before its disk had the line
        return None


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
