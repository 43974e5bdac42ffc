"""A run's checkpoints: safetensors and JSON, tied to no engine and no number of ranks."""

import functools
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainers.checkpoint.files import TensorReader, creating, remove, verify, write_tensors
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.run import changes, checkpoint_record, identity, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record
from trainers.run.run_files import checkpoint_dir, saved_steps

log = logging.getLogger(__name__)


@dataclass
class RunState:
    """Where a run stands between two steps. A checkpoint's record has these fields."""

    step: int = 0
    algorithm: dict[str, Any] = field(default_factory=dict)  # what its `state` gave
    unreported: dict[str, float] | None = field(default_factory=dict)  # the step's metrics, until it is evaluated
    has_had_gradient: bool = False
    measure_changes: list[int] = field(default_factory=list)  # the steps after which scores measure something else

    @property
    def reported_step(self) -> int | None:
        """The last step whose metrics are out, or None at the start of a run."""
        if not self.step:
            return None
        return self.step if self.unreported is None else self.step - 1


class Checkpoints:
    """Opening them checks the newest against the config, before any weights are loaded.

    The first rank keeps them. The others need not see its disk.
    """

    def __init__(self, folder: Path, config: Config, peers: Peers) -> None:
        self._run, self._config, self._peers = folder, config, peers
        self._damaged: list[Path] = []
        self._identity: Record = {}
        self._sources: dict[str, Any] = {}
        self.model: dict[str, Any] = {}  # what the language model needs to be built the same again
        with peers.busy():
            self.record: Record = peers.run_on_main_process(self._newest)  # of the one that the run resumes, if any
        self.changed_keys: list[str] = peers.run_on_main_process(self._changed_keys)  # since that was saved
        self.step: int | None = self.record.get("step")  # of the newest
        self.files: dict[str, int] = self.record.get("files", {})  # their checksums, on the first rank
        self._saved_at = time.monotonic()

    def confirm(self, sources: dict[str, Any]) -> None:
        """`sources` tell the model and the data by what they hold, where they come from the hub."""
        self._sources, was = sources, self.record.get("sources", {})
        differing = [key for key, now in sources.items() if was.get(key, now) != now]
        if not differing:
            return
        found = [f"its {key.replace('_', ' ')}: {was[key]} before, and {sources[key]} now" for key in differing]
        data, hint = self._config.data, ""
        if "tokenizer_size" in differing and data.source == "megatron":
            hint = " A new model takes the tokenizer/ that is beside its corpus, unless that is moved away."
        elif data.source == "file" and data.eval:
            hint = " The files of data.eval are left out of data.train; to train on them, set data.eval=null."
        raise ConfigError(f"{identity.different_run(self._run, found)}{hint}")

    def resumed_state(self) -> RunState:
        if not self.record:
            return RunState()
        state = RunState(**{one.name: self.record[one.name] for one in fields(RunState)})
        if any(changes.is_among(key, changes.MEASURE) for key in self.changed_keys):
            state.measure_changes = [*state.measure_changes, state.reported_step or 0]
        return state

    def restore(self, engine: Engine) -> None:
        """Load the newest into the engine, if there is one."""
        if self.step is None:
            return
        path = self._path(self.step)
        if (layout := self.record["layout"]) and layout != engine.layout:
            raise ConfigError(
                f"{path} holds 8-bit moments laid out for {layout}, which cannot be resharded for {engine.layout}. "
                "Resume with the engine and ranks that it had."
            )
        self._peers.barrier()
        is_shared = all(self._peers.all_gather_object(self._can_see(path)))
        for role in (role for role in engine.roles if role in self.record["roles"]):
            read: Any = TensorReader(path / role) if is_shared or self._peers.is_main_process else lambda _: {}
            engine.load_state(role, read if is_shared else functools.partial(self._relay, read, engine))
        for damaged in self._damaged:  # or it would count as the newest, and outlive the good ones
            damaged.rename(run_folder.unused(damaged.with_name(f"damaged-{damaged.name}")))
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        settings = self._config.checkpoint
        if settings.every and step % settings.every == 0:
            return True
        minutes = settings.every_minutes
        return bool(minutes and self._peers.all_gather_object(time.monotonic() - self._saved_at > 60 * minutes)[0])

    def save(self, state: RunState, engine: Engine) -> None:
        if self._peers.is_main_process:
            with self._peers.busy():
                self._write(state, engine)
        else:
            for role in engine.roles:
                deque(engine.state(role), maxlen=0)  # every rank takes part in gathering it
        self._peers.barrier()
        self.step, self._saved_at = state.step, time.monotonic()

    def amend(self, state: RunState) -> None:
        """Record what a start that took no step has done: the last evaluation, perhaps under mended keys."""
        if self._peers.is_main_process and self.record and (self.changed_keys or self.record["unreported"] is not None):
            checkpoint_record.write(self._path(state.step), self.record | asdict(state) | self._identity)

    def prune(self) -> None:
        """Delete those beyond `checkpoint.keep`."""
        with self._peers.busy():
            for step in saved_steps(self._run)[: -self._config.checkpoint.keep] if self._peers.is_main_process else ():
                remove(self._path(step), self._run)
        self._peers.barrier()

    def _write(self, state: RunState, engine: Engine) -> None:
        path = self._path(state.step)
        for stale in (*path.parent.glob(".step-*.partial"), *path.parent.glob(".step-*.old")):  # from a kill
            shutil.rmtree(stale, ignore_errors=True)
        record = asdict(state) | self._identity
        record |= {"roles": list(engine.roles), "layout": engine.layout, "sources": self._sources, "model": self.model}
        try:
            with creating(path) as folder:
                files: dict[str, int] = {}
                for role in engine.roles:
                    files |= write_tensors(folder / role, engine.state(role))
                checkpoint_record.write(folder, record | {"files": files})
        except (OSError, SafetensorError) as error:
            kept = "It has no other yet." if self.step is None else f"That of step {self.step} is whole."
            raise RunError(
                f"Cannot write the checkpoint {path} ({brief(error)}). {kept} Make room, and run the command again."
            ) from error
        self.files = files

    def _relay(self, read: Callable[[str], dict[str, Tensor]], engine: Engine, name: str) -> dict[str, Tensor]:
        return self._peers.broadcast_tensor_dict(0, read(name), engine.device.torch_device)

    def _can_see(self, path: Path) -> bool:
        try:
            return checkpoint_record.read(path)["files"] == self.record["files"]
        except DamagedCheckpoint:
            return False

    def _newest(self) -> Record:
        """Return the record of the newest that is whole. With none at all, it is empty."""
        self._identity = identity.of(self._config)
        notices: list[str] = []
        for step in reversed(saved_steps(self._run)):
            try:
                record = self._checked(step)
            except DamagedCheckpoint as damage:
                notices.append(f"{self._path(step)} is damaged ({damage})")
                self._damaged.append(self._path(step))
                continue
            for notice in notices:
                log.warning(f"{notice}, so the run goes on from step-{step}.")
            return record
        if notices:
            raise ConfigError(
                f"{'; '.join(notices)}, and no whole one is older. To start anew, choose another output_dir."
            )
        return {}

    def _checked(self, step: int) -> Record:
        record = checkpoint_record.read(self._path(step))
        if record["step"] != step:
            raise DamagedCheckpoint(f"state.json is of step {record['step']}")
        if found := list(identity.differences(record, self._identity)):
            raise identity.different_run(self._run, found)
        verify(self._path(step), record["files"])
        return record

    def _changed_keys(self) -> list[str]:
        return identity.changed_keys(self.record, self._identity) if self.record else []

    def _path(self, step: int) -> Path:
        return checkpoint_dir(self._run, step)
