"""A run as its folder describes it: its config, its kept steps, and what it was started with."""

import copy
import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.files import expanded
from trainers.config.stored import from_dict
from trainers.run import changes, checkpoint_record, command_log, run_files, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record


@dataclass(frozen=True)
class SavedRun:
    """What the commands that take a run's folder start from."""

    folder: Path
    values: dict[str, Any]  # The config of its last start, with all of today's keys, and with secrets hidden.
    workdir: Path | None  # Where that start was typed.
    typed_keys: list[str]  # The keys, groups and flags of all its starts.

    @classmethod
    def open(cls, name: str | Path) -> "SavedRun":
        """Read the folder, or raise ConfigError if it is not that of a training run."""
        folder = expanded(name).resolve()
        stored = run_folder.stored_config(folder)
        workdir = command_log.last_workdir(folder)
        if not stored:
            stored, workdir = _queued_job(folder)
        if not stored:
            raise ConfigError(f"{name} is not a run's folder. {_advice(folder)}")
        if stored["command"] != "train":
            raise ConfigError(f"{name} was written by `{stored['command']}`. Give the folder of a training run.")
        return cls(folder, dataclasses.asdict(from_dict(stored)), workdir, command_log.typed_keys(folder))

    def kept_step(self, wanted: int | None) -> int:
        """Return the step, by default the newest, or raise ConfigError if it has no checkpoint."""
        steps = run_files.saved_steps(self.folder)
        if not steps:
            final = self.folder / "final"
            hint = f"Its trained model is {final}." if final.is_dir() else "`resume` trains it from the start."
            raise ConfigError(f"{self.folder} has no checkpoint. {hint}")
        if wanted is not None and wanted not in steps:
            raise ConfigError(
                f"{self.folder} has no checkpoint of step {wanted}. Choose from {', '.join(map(str, steps))}. "
                "checkpoint.keep and checkpoint.keep_every say which ones a run keeps."
            )
        return wanted or steps[-1]

    def checkpoint(self, step: int) -> Path:
        return run_files.checkpoint_dir(self.folder, step)

    def record(self, step: int) -> Record:
        try:
            return checkpoint_record.read(self.checkpoint(step))
        except DamagedCheckpoint as damage:
            raise ConfigError(f"{self.checkpoint(step)} is damaged ({damage}). Choose another step.") from None

    def as_at(self, step: int, keys: Iterable[str]) -> "SavedRun":
        """Return the run with these keys as the step was trained with them, since a later start may have others."""
        entries = list(keys)
        settings = self.record(step)["settings"]
        values = copy.deepcopy(self.values)
        changed = changes.changed(settings, changes.settings(values))
        for key in changed:
            if changes.is_among(key, entries):
                _restore(values, key, settings)
        return dataclasses.replace(self, values=dataclasses.asdict(from_dict(values)))


def _restore(values: dict[str, Any], key: str, settings: changes.Settings) -> None:
    """Give a key its value in `settings`. An entry that those lack is taken out, and a declared key then defaults."""
    *blocks, name = key.split(".")
    parents = [values]
    for block in blocks:
        parents.append(parents[-1].setdefault(block, {}))
    if key in settings:
        parents[-1][name] = settings[key]
        return
    for parent, child in zip(reversed(parents), [name, *reversed(blocks)], strict=True):
        parent.pop(child, None)
        if parent:
            break


def _queued_job(folder: Path) -> tuple[dict[str, Any], Path | None]:
    """Return the config and the working folder of a job that has never left its queue, if the folder has one."""
    try:
        job = json.loads((run_files.logs_dir(folder) / "job.json").read_bytes())
        return job["config"], Path(job["workdir"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}, None


def _advice(folder: Path) -> str:
    if not folder.is_dir():
        return "There is no such folder."
    for parent in folder.parents[:2]:
        if run_folder.stored_config(parent):
            step = folder.name.removeprefix("step-")
            return f"Give {parent}{f' step={step}' if step.isdecimal() else ''}."
    inner = sorted(path.parent for path in folder.glob("*/config.yaml") if run_folder.stored_config(path.parent))
    if inner:
        return f"Give one of the runs within it, such as {inner[0]}."
    return "It has no config.yaml that a run has written."
