"""A run's checkpoints: safetensors and JSON, tied to no engine and no number of ranks."""

import functools
import json
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainers.checkpoint.files import TensorReader, checksums, remove, replacing, write_tensors
from trainers.config import identity
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.run_files import checkpoint_dir, saved_steps
from trainers.config.schema import Config
from trainers.engines.base import Engine
from trainers.ranks.peers import Peers

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Checkpoints:
    """Opening them checks the newest against the config, before any weights are loaded.

    The first rank keeps them. The others need not see its disk.
    """

    def __init__(self, folder: Path, config: Config, peers: Peers) -> None:
        self._run, self._folder, self._config, self._peers = folder, folder / "checkpoints", config, peers
        self._damaged: list[Path] = []
        self._identity: dict[str, Any] = {}
        self._sources: dict[str, Any] = {}
        with peers.busy():
            self._record = peers.ask_first(self._newest)
        self.step: int | None = self._record.get("step")  # of the newest
        self.unreported: dict[str, float] | None = self._record.get("unreported")  # that step's metrics, if any
        self._saved_at = time.monotonic()

    @property
    def reported_step(self) -> int | None:
        """The last one whose metrics were out when the newest was saved."""
        return self.step and self.step - (self.unreported is not None)

    def confirm(self, sources: dict[str, Any]) -> None:
        """`sources` tell the model and the data by what they hold, where they come from the hub."""
        self._sources, was = sources, self._record.get("sources", {})
        if changes := [
            f"{key} was {was[key]}, and is {now}" for key, now in sources.items() if was.get(key, now) != now
        ]:
            raise identity.different_run(self._run, changes)

    def restore(self, engine: Engine) -> dict[str, Any] | None:
        """Load the newest into the engine, if there is one, and return the algorithm's state."""
        if self.step is None:
            return None
        path = self._path(self.step)
        if (layout := self._record.get("layout")) and layout != engine.layout:
            raise ConfigError(
                f"{path} holds 8-bit moments laid out for {layout}, which cannot be resharded for {engine.layout}. "
                "Resume with the engine and ranks that it had."
            )
        self._peers.wait()
        is_shared = all(self._peers.gather(_record_in(path) == self._record))
        for role in (role for role in engine.roles if role in self._record.get("roles", _trained(engine))):
            read: Any = TensorReader(path / role) if is_shared or self._peers.is_first else lambda _: {}
            engine.load_state(role, read if is_shared else functools.partial(self._relay, read, engine))
        for damaged in self._damaged:  # or it would count as the newest, and outlive the good ones
            shutil.rmtree(aside := damaged.with_name(f"damaged-{damaged.name}"), ignore_errors=True)
            damaged.rename(aside)
        self._saved_at = time.monotonic()
        return self._record["algorithm"]

    def is_due(self, step: int) -> bool:
        settings = self._config.checkpoint
        if settings.every and step % settings.every == 0:
            return True
        minutes = settings.every_minutes
        return bool(minutes and self._peers.gather(time.monotonic() - self._saved_at > 60 * minutes)[0])

    def save(self, step: int, engine: Engine, algorithm: dict[str, Any], unreported: dict[str, float] | None) -> None:
        if step == self.step:
            return
        start = time.monotonic()
        if self._peers.is_first:
            record = {"format_version": FORMAT_VERSION, "step": step, "algorithm": algorithm, "unreported": unreported}
            record |= {"roles": list(engine.roles), "layout": engine.layout, "sources": self._sources, **self._identity}
            with self._peers.busy():
                self._write(self._path(step), engine, record)
        else:
            for role in engine.roles:
                deque(engine.state(role), maxlen=0)  # every rank takes part in gathering it
        self._peers.wait()
        self.step, self._saved_at = step, time.monotonic()
        grace = self._config.launcher.grace_seconds
        if grace and self._saved_at - start > grace:
            log.warning(
                f"A save takes longer than launcher.grace_seconds={grace:g}, so a signal would not save. Raise it."
            )

    def _write(self, path: Path, engine: Engine, record: dict[str, Any]) -> None:
        for stale in self._folder.glob(".step-*"):  # from saves that were cut short
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with replacing(path) as folder:
                sums: dict[str, int] = {}
                for role in engine.roles:
                    sums |= write_tensors(folder / role, engine.state(role))
                (folder / "state.json").write_text(json.dumps(record | {"files": sums}, indent=2))
        except (OSError, SafetensorError) as error:
            kept = "It has no other yet." if self.step is None else f"That of step {self.step} is whole."
            raise RunError(
                f"Cannot write the checkpoint {path} ({brief(error)}). {kept} Make room, and run the command again."
            ) from error
        for old in saved_steps(self._run)[: -self._config.checkpoint.keep]:
            remove(self._path(old))

    def _relay(self, read: Callable[[str], dict[str, Tensor]], engine: Engine, name: str) -> dict[str, Tensor]:
        return self._peers.tensors_of(0, read(name), engine.device.place)

    def _newest(self) -> dict[str, Any]:
        """The record of the newest that is whole. With none at all, it is empty."""
        self._identity = identity.of(self._config)
        notices: list[str] = []
        for path in map(self._path, reversed(saved_steps(self._run))):
            record = _record_in(path)
            if record and record["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"{path} has format {record['format_version']}, from a newer hydra-trainers. Upgrade."
                )
            if record and (changes := list(identity.differences(record, self._identity))):
                raise identity.different_run(self._run, changes)
            if not (fault := next(_faults(path, record), None)):
                for notice in notices:
                    log.warning(f"{notice}, so the run goes on from {path.name}.")
                return record or {}
            notices.append(f"{path} is damaged ({fault})")
            self._damaged.append(path)
        if notices:
            raise ConfigError(f"{notices[0]}, and no whole one is older. To start anew, choose another output_dir.")
        return {}

    def _path(self, step: int) -> Path:
        return checkpoint_dir(self._run, step)


def _record_in(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((path / "state.json").read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        return None
    return record if version > FORMAT_VERSION or {"step", "algorithm", "run"} <= record.keys() else None


def _faults(path: Path, record: dict[str, Any] | None) -> Iterator[str]:
    if record is None:
        yield "state.json cannot be read"
        return
    found = checksums(path)
    for name, crc in record.get("files", {}).items():
        if found.get(name) != crc:
            yield f"{name} {'has changed' if name in found else 'is missing'}"


def _trained(engine: Engine) -> list[str]:
    return [name for name, role in engine.roles.items() if role.trainable]
