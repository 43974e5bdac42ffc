"""A run's checkpoints: safetensors and JSON, tied to no engine and no number of ranks."""

import functools
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainers.checkpoint.files import TensorReader, replacing, write_tensors
from trainers.config.errors import ConfigError, brief
from trainers.config.schema import Config
from trainers.engines.base import Engine
from trainers.peers import Peers

FORMAT_VERSION = 1
# The keys that give saved weights and a saved place in the data their meaning.
IDENTITY = (
    *("algo.name", "algo.critic_path", "optim.name", "seed"),
    *(f"model.{key}" for key in ("path", "shape", "config", "quantize", "module")),
    *(f"model.lora.{key}" for key in ("rank", "alpha", "targets", "init")),
    *(f"data.{key}" for key in ("source", "repo", "subset", "train", "dataset", "shuffle", "split")),
)


class Checkpoints:
    """Opening them checks the newest against the config, before any weights are loaded."""

    def __init__(self, folder: Path, config: Config, peers: Peers) -> None:
        self._folder, self._config, self._peers = folder / "checkpoints", config, peers
        self._record = peers.ask_first(self._newest)  # the first node keeps them, and the others may not see its disk
        self.step: int | None = self._record["step"] if self._record else None

    def restore(self, engine: Engine) -> dict[str, Any] | None:
        """Load the newest into the engine, if there is one, and return the algorithm's state."""
        if self.step is None or self._record is None:
            return None
        path = self._path(self.step)
        if (layout := self._record.get("layout")) and layout != engine.layout:
            raise ConfigError(
                f"{path} holds 8-bit moments laid out for {layout}, which cannot be resharded for {engine.layout}. "
                f"Resume with that, or start a new run from the weights in final/."
            )
        is_shared = all(self._peers.gather(_text(path / "state.json") == json.dumps(self._record, indent=2)))
        try:
            for role in _trained(engine):
                read: Any = TensorReader(path / role) if is_shared or self._peers.is_first else lambda _: {}
                engine.load_state(role, read if is_shared else functools.partial(self._relay, read, engine))
        except (SafetensorError, KeyError) as error:
            raise _damaged(path, error) from error
        return self._record["algorithm"]

    def save(self, step: int, engine: Engine, algorithm: dict[str, Any]) -> None:
        if step == self.step:
            return
        if self._peers.is_first:
            with self._peers.busy(), replacing(self._path(step)) as folder:
                for role in _trained(engine):
                    write_tensors(folder / role, engine.state(role))
                record = {
                    "format_version": FORMAT_VERSION,
                    "step": step,
                    "layout": engine.layout,
                    "algorithm": algorithm,
                }
                (folder / "state.json").write_text(json.dumps(record | {"run": _identity(self._config)}, indent=2))
            for old in self._steps()[: -self._config.checkpoint.keep]:
                shutil.rmtree(self._path(old))
        else:
            for role in _trained(engine):
                deque(engine.state(role), maxlen=0)  # every rank takes part in gathering it
        self.step = step
        self._peers.wait()

    def _relay(self, read: Callable[[str], dict[str, Tensor]], engine: Engine, name: str) -> dict[str, Tensor]:
        return self._peers.tensors_of(0, read(name), engine.device.place)

    def _newest(self) -> dict[str, Any] | None:
        return self._read(self._path(steps[-1])) if (steps := self._steps()) else None

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            record = json.loads((path / "state.json").read_text())
            version = record["format_version"]
        except (OSError, ValueError, KeyError) as error:
            raise _damaged(path, error) from error
        if version > FORMAT_VERSION:
            raise ConfigError(f"{path} has format {version}, from a newer hydra-trainers. Upgrade to resume it.")
        now = _identity(self._config)
        changes = [f"{key} was {was!r}, and is {now[key]!r}" for key, was in record["run"].items() if was != now[key]]
        if changes:
            raise ConfigError(
                f"{self._folder.parent} holds a different run: {'; '.join(changes)}. "
                "Restore that to resume it, or choose another output_dir."
            )
        return record


def _text(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def _trained(engine: Engine) -> list[str]:
    return [name for name, role in engine.roles.items() if role.trainable]


def _identity(config: Config) -> dict[str, Any]:
    values = {key: attrgetter(key)(config) for key in IDENTITY}
    # `./model/` is `model`.
    return {
        key: os.path.normpath(value) if value and isinstance(value, str) else value for key, value in values.items()
    }


def _damaged(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"{path} is damaged ({brief(error)}). Move it away to resume from the one before.")
