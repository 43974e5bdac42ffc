"""When a run saves, which checkpoints it keeps, and from which one it resumes."""

import logging
import shutil
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from torch import Tensor

from trainers.checkpoint import format_v1
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.run import changes, checkpoint_record, identity, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record
from trainers.run.run_files import checkpoint_dir, saved_steps

log = logging.getLogger(__name__)

UNFINISHED = "unfinished-step-"


@dataclass
class RunState:
    """Where a run stands between two steps. A checkpoint's record has these fields."""

    step: int = 0
    algorithm: dict[str, Any] = field(default_factory=dict)  # What its `state` returned.
    unreported: dict[str, float] | None = field(default_factory=dict)  # The step's metrics, until it is evaluated.
    has_had_gradient: bool = False
    measure_changes: list[int] = field(default_factory=list)  # After these steps, scores measure something else.

    @property
    def reported_step(self) -> int | None:
        """The last step whose metrics are out, or None at the start of a run."""
        if not self.step:
            return None
        return self.step if self.unreported is None else self.step - 1


class CheckpointManager:
    """A run's checkpoints. The first rank keeps them, and the others need not see its disk.

    The constructor checks the newest one against the config, before any weights are loaded.
    """

    def __init__(self, config: Config, peers: Peers) -> None:
        self._config = config
        self._peers = peers
        self._run = config.folder
        self._damaged: list[Path] = []
        self._sources: dict[str, Any] = {}
        self.identity: Record = {}  # It describes this start, and only the first rank has it.
        self.model: dict[str, Any] = {}  # With this, the language model can be built the same again.

        with peers.busy():
            self.record: Record = peers.run_on_main_process(self._find_newest)  # It is empty for a new run.
        self.changed_keys: list[str] = peers.run_on_main_process(self._find_changed_keys)

        # These three describe the newest checkpoint, and change with each save.
        self.step: int | None = self.record.get("step")
        self.checksums: format_v1.Checksums = self.record.get("files", {})  # Only the first rank uses them.
        self._saved_at = time.monotonic()

    def check_sources(self, sources: dict[str, Any]) -> None:
        """Raise ConfigError if the model or the data hold something else than they did, as a hub's repository may."""
        self._sources = sources
        before = self.record.get("sources", {})
        differing = [key for key, now in sources.items() if key in before and before[key] != now]
        if not differing:
            return
        found = [f"its {key.replace('_', ' ')}: {before[key]} before, and {sources[key]} now" for key in differing]
        data = self._config.data
        hint = ""
        if "tokenizer_size" in differing and data.source == "megatron":
            hint = " A new model takes the tokenizer/ that is beside its corpus, unless that is moved away."
        elif data.source == "file" and data.eval:
            hint = " The files of data.eval are left out of data.train; to train on them, set data.eval=null."
        raise ConfigError(f"{identity.different_run(self._run, found)}{hint}")

    def resumed_state(self) -> RunState:
        """Return the state that the run starts from."""
        if not self.record:
            return RunState()
        state = RunState(**{one.name: self.record[one.name] for one in fields(RunState)})
        if any(changes.is_among(key, changes.MEASURE) for key in self.changed_keys):
            state.measure_changes = [*state.measure_changes, state.reported_step or 0]
        return state

    def resumed_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of the algorithm's state, which can be too large to travel with the record."""
        if self.step is None or format_v1.ARRAYS_FILE not in self.record["files"]:
            return {}
        arrays = format_v1.read_arrays(self.path(self.step)) if self._peers.is_main_process else {}
        return self._peers.all_gather_object(arrays)[0]

    def restore(self, engine: Engine) -> None:
        """Load the newest checkpoint into the engine, if there is one."""
        if self.step is None:
            return
        path = self.path(self.step)
        layout = self.record["layout"]
        if layout and layout != engine.layout:
            raise ConfigError(
                f"{path} holds 8-bit moments laid out for {layout}, which cannot be resharded for {engine.layout}. "
                "Resume with the engine and ranks that it had."
            )
        self._peers.barrier()
        is_shared = all(self._peers.all_gather_object(self._can_see(path)))
        for role in _saved_roles(engine):
            if role in self.record["roles"]:
                read = format_v1.TensorReader(path / role) if is_shared else self._broadcaster(path / role, engine)
                engine.load_state(role, read)
        for damaged in self._damaged:  # Under its own name it would count as the newest, and outlive the good ones.
            damaged.rename(run_folder.unused(damaged.with_name(f"damaged-{damaged.name}")))
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Return whether to save after this step. All ranks go by the first one's clock."""
        settings = self._config.checkpoint
        if settings.every and step % settings.every == 0:
            return True
        if not settings.every_minutes:
            return False
        is_overdue = time.monotonic() - self._saved_at > 60 * settings.every_minutes
        return self._peers.all_gather_object(is_overdue)[0]

    def save(self, state: RunState, engine: Engine) -> None:
        self.checksums = self._save_to(self.path(state.step), state, engine)
        self.step = state.step
        self._saved_at = time.monotonic()

    def save_unfinished(self, state: RunState, engine: Engine) -> Path:
        """Save a step that has had only some of its updates, under a name that no resume takes. Return its folder."""
        path = self._unfinished_path(state.step)
        if self._peers.is_main_process and path.exists():  # The same step has failed before.
            format_v1.remove(path, self._run)
        self._save_to(path, state, engine)
        return path

    def amend(self, state: RunState) -> None:
        """Record what a start that took no step has done: the last evaluation, perhaps under mended keys."""
        if not (self._peers.is_main_process and self.record):
            return
        if self.changed_keys or self.record["unreported"] is not None:
            algorithm, _ = format_v1.split_arrays(state.algorithm)  # Their file stays as it is.
            record = self.record | asdict(state) | self.identity | {"algorithm": algorithm}
            checkpoint_record.write(self.path(state.step), record)

    def prune(self) -> None:
        """Delete the checkpoints beyond `checkpoint.keep`, and the unfinished steps that the newest has passed."""
        if self._peers.is_main_process:
            with self._peers.busy():
                for step in saved_steps(self._run)[: -self._config.checkpoint.keep]:
                    format_v1.remove(self.path(step), self._run)
                for path in self.path(0).parent.glob(f"{UNFINISHED}*"):
                    number = path.name.removeprefix(UNFINISHED)
                    if number.isdecimal() and int(number) <= (self.step or 0):
                        format_v1.remove(path, self._run)
        self._peers.barrier()

    def path(self, step: int) -> Path:
        return checkpoint_dir(self._run, step)

    def _unfinished_path(self, step: int) -> Path:
        return self.path(step).with_name(f"{UNFINISHED}{step}")

    def _save_to(self, path: Path, state: RunState, engine: Engine) -> format_v1.Checksums:
        """Return the files' checksums on the first rank, which writes them."""
        checksums = {}
        if self._peers.is_main_process:
            with self._peers.busy():
                checksums = self._write(path, state, engine)
        else:
            for role in _saved_roles(engine):
                deque(engine.state(role), maxlen=0)  # Every rank takes part in gathering the state.
        self._peers.barrier()
        return checksums

    def _write(self, path: Path, state: RunState, engine: Engine) -> format_v1.Checksums:
        for pattern in (".*step-*.partial", ".*step-*.old"):  # A kill can leave these.
            for stale in path.parent.glob(pattern):
                shutil.rmtree(stale, ignore_errors=True)
        record = {
            **asdict(state),
            **self.identity,
            "roles": _saved_roles(engine),
            "layout": engine.layout,
            "sources": self._sources,
            "model": self.model,
        }
        try:
            return format_v1.write(path, record, engine.state)
        except (OSError, SafetensorError) as error:
            kept = "It has no other yet." if self.step is None else f"That of step {self.step} is whole."
            raise RunError(
                f"Cannot write the checkpoint {path} ({brief(error)}). {kept} Make room, and run the command again."
            ) from error

    def _broadcaster(self, folder: Path, engine: Engine) -> Callable[[str], dict[str, Tensor]]:
        """Return a reader for ranks that do not all see the folder. The first reads, and sends to the others."""
        reader = format_v1.TensorReader(folder) if self._peers.is_main_process else None

        def read(name: str) -> dict[str, Tensor]:
            tensors = reader(name) if reader else {}
            return self._peers.broadcast_tensor_dict(0, tensors, engine.device.torch_device)

        return read

    def _can_see(self, path: Path) -> bool:
        try:
            return checkpoint_record.read(path)["files"] == self.record["files"]
        except DamagedCheckpoint:
            return False

    def _find_newest(self) -> Record:
        """Return the record of the newest checkpoint that is whole. With none at all, it is empty."""
        self.identity = identity.of(self._config)
        notices: list[str] = []
        for step in reversed(saved_steps(self._run)):
            try:
                record = self._read_checked(step)
            except DamagedCheckpoint as damage:
                notices.append(f"{self.path(step)} is damaged ({damage})")
                self._damaged.append(self.path(step))
                continue
            for notice in notices:
                log.warning(f"{notice}, so the run goes on from step-{step}.")
            return record
        if notices:
            raise ConfigError(
                f"{'; '.join(notices)}, and no whole one is older. To start anew, choose another output_dir."
            )
        return {}

    def _read_checked(self, step: int) -> Record:
        record = checkpoint_record.read(self.path(step))
        if record["step"] != step:
            raise DamagedCheckpoint(f"state.json is of step {record['step']}")
        differences = list(identity.differences(record, self.identity))
        if differences:
            raise identity.different_run(self._run, differences)
        format_v1.verify(self.path(step), record["files"])
        return record

    def _find_changed_keys(self) -> list[str]:
        """Return the keys that have changed since the newest checkpoint was saved."""
        return identity.changed_keys(self.record, self.identity) if self.record else []


def _saved_roles(engine: Engine) -> list[str]:
    return [name for name, role in engine.roles.items() if role.is_saved]
