"""When a run saves, which checkpoints it keeps, and from which one it resumes."""

import contextlib
import copy
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainers.checkpoint import reading, space, tensor_files, untried, writing
from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.planning import host_memory
from trainers.run import changes, checkpoint_record, identity, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record
from trainers.run.run_files import checkpoint_dir, saved_steps

log = logging.getLogger(__name__)

UNFINISHED = "unfinished-step-"
COPY_SHARE = 0.5  # of the host's free memory. A rank whose part is larger writes it before training goes on.


@dataclass
class RunState:
    """Where a run stands between two steps. A checkpoint's record has these fields, but for the arrays."""

    step: int = 0
    algorithm: dict[str, Any] = field(default_factory=dict)  # What its `state` returned.
    unreported: dict[str, float] | None = field(default_factory=dict)  # The step's metrics, until it is evaluated.
    has_had_gradient: bool = False
    measure_changes: list[int] = field(default_factory=list)  # After these steps, scores measure something else.
    arrays: tensor_files.Arrays = field(default_factory=dict)  # What the algorithm's `own_arrays` returned.

    def as_record(self) -> Record:
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "arrays"})

    @property
    def reported_step(self) -> int | None:
        """The last step whose metrics are out, or None at the start of a run."""
        if not self.step:
            return None
        return self.step if self.unreported is None else self.step - 1


class CheckpointManager:
    """A run's checkpoints. They are in the first rank's folder, and the others need not see it.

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

        self._pending: writing.Save | None = None
        self.awaits_verdict = False  # of the save in the background, the same on every rank
        self._save_numbers = itertools.count()

        with peers.busy():
            peers.run_on_main_process(self._describe_start)
            self.record = self._find_newest()  # It is empty for a new run.
        self.changed_keys: list[str] = peers.run_on_main_process(self._find_changed_keys)

        # These describe the newest checkpoint, and change with each save.
        self.step: int | None = self.record.get("step")  # It may still be on its way to the disk.
        self._whole_step = self.step
        self.checksums: tensor_files.Checksums = self.record.get("files", {})  # Only the first rank uses them.
        self._saved_at = time.monotonic()

        # Until `confirm_start`, a run that has resumed from an untried checkpoint confirms no save.
        self._sound_step = peers.run_on_main_process(lambda: untried.newest_sound_step(self._run, self.step or 0))
        self.is_start_untried = self._sound_step != self.step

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
        state = RunState(**{name: self.record[name] for name in RunState().as_record()})
        if any(changes.is_among(key, changes.MEASURE) for key in self.changed_keys):
            state.measure_changes = [*state.measure_changes, state.reported_step or 0]
        return state

    def resumed_arrays(self) -> list[tensor_files.Arrays]:
        """Return this rank's share of the arrays that the ranks have saved."""
        return reading.read_arrays(self.path(self.step or 0), self.record, self._peers)

    def restore(self, engine: Engine) -> None:
        """Load the newest checkpoint into the engine, if there is one."""
        if self.step is None:
            return
        reading.load(self.path(self.step), self.record, engine, self._peers)
        for damaged in self._damaged:  # Under its own name it would count as the newest, and outlive the good ones.
            damaged.rename(run_folder.unused(damaged.with_name(f"damaged-{damaged.name}")))
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Return whether to save after this step. All ranks go by the first one's clock."""
        settings = self._config.checkpoint
        if (settings.every and step % settings.every == 0) or settings.keeps_for_good(step):
            return True
        if not settings.every_minutes:
            return False
        is_overdue = time.monotonic() - self._saved_at > 60 * settings.every_minutes
        return self._peers.any(is_overdue and self._peers.is_main_process)

    def plan(self, engine: Engine, total_steps: int) -> dict[str, str]:
        """Refuse a disk that is too small, and return the plan's line. Every rank makes the call."""
        size = engine.state_size()

        def check_room() -> None:
            with self._peers.busy():
                writing.remove_leftovers(self.path(0).parent)
            if size:
                space.check_room(self._config, size, self.step or 0, total_steps, self.is_start_untried)

        self._peers.run_on_main_process(check_room)
        facts = [f"about {space.describe_bytes(size.checkpoint)} each"] if size else []
        settings = self._config.checkpoint
        also = f" and one every {settings.keep_every} steps" if settings.keep_every else ""
        facts.append(f"the newest {settings.keep}{also} kept")
        if not self._is_folder_shared:
            facts.append("written by the first rank alone, since not every node sees the folder")
        return {"checkpoints": ", ".join(facts)}

    def start_save(self, state: RunState, engine: Engine) -> None:
        """Copy the state, and write it in the background. Older checkpoints stay until `confirm_save`."""
        share = host_memory.available_bytes() / engine.device.local_world_size
        self._start(state, engine, copy_bytes=COPY_SHARE * share)

    def confirm_save(self) -> None:
        """Say that the weights of the save in the background are sound, so that the oldest checkpoints may go."""
        if self._pending and self.awaits_verdict:
            self._pending.judge(is_sound=not self.is_start_untried)
        self.awaits_verdict = False

    def confirm_start(self) -> None:
        """Say that the untried weights which the run has resumed from are sound, so that older checkpoints may go."""
        self.is_start_untried = False
        if self._peers.is_main_process:
            with self._peers.busy():
                self._prune(self._whole_step or 0)

    def drop_untried(self) -> None:
        """After a divergence, take away the checkpoints whose weights have not been found sound."""
        is_suspect = self.awaits_verdict
        good_step = self._sound_step if self.is_start_untried else self._whole_step
        self.finish_save()
        if not (is_suspect or self.is_start_untried):
            return
        if self._peers.is_main_process:
            if is_suspect and self.step:
                tensor_files.remove(self.path(self.step), self._run)
            for path in [self.path(step) for step in saved_steps(self._run) if step > (good_step or 0)]:
                # The data may be at fault instead, so what an earlier start has saved is not deleted.
                aside = path.rename(run_folder.unused(path.with_name(f"untried-{path.name}")))
                log.warning(f"The weights of {path.name} have given no gradient. It is set aside as {aside}.")
        self.step = good_step
        self._whole_step = good_step

    def save(self, state: RunState, engine: Engine, is_sound: bool) -> None:
        """Write the state without a copy, and wait until it is whole."""
        self._start(state, engine, copy_bytes=0)
        if is_sound:
            self.confirm_save()
        self.finish_save()

    def finish_save(self, waits: bool = True) -> None:
        """Raise the error of a save in the background, if it has had one. This is no collective."""
        pending = self._pending
        if not pending or not (waits or pending.is_done()):
            return
        if self.awaits_verdict:
            pending.judge(is_sound=False)
        self._pending = None
        self.awaits_verdict = False
        with self._explaining_failure(self.path(self.step or 0)):
            self.checksums = pending.result()
        self._whole_step = self.step

    def save_unfinished(self, state: RunState, engine: Engine) -> Path:
        """Save a step that has had only some of its updates, under a name that no resume takes. Return its folder."""
        path = self._unfinished_path(state.step)
        self.finish_save()
        if self._peers.is_main_process and path.exists():  # The same step has failed before.
            tensor_files.remove(path, self._run)
        with self._explaining_failure(path):
            save = self._new_save(path, state, engine, copy_bytes=0)
            save.judge(is_sound=False)
            save.result()
        return path

    def amend(self, state: RunState) -> None:
        """Record what a start that took no step has done: the last evaluation, perhaps under mended keys."""
        if not (self._peers.is_main_process and self.record):
            return
        if self.changed_keys or self.record["unreported"] is not None:
            checkpoint_record.write(self.path(state.step), self.record | state.as_record() | self.identity)

    def path(self, step: int) -> Path:
        return checkpoint_dir(self._run, step)

    def _unfinished_path(self, step: int) -> Path:
        return self.path(step).with_name(f"{UNFINISHED}{step}")

    @functools.cached_property
    def _is_folder_shared(self) -> bool:
        self._peers.run_on_main_process(lambda: self._run.mkdir(parents=True, exist_ok=True))
        checkpoints = self.path(0).parent  # It may be a link to another disk.
        has_folder = self._peers.run_on_main_process(checkpoints.exists)
        return writing.is_shared(checkpoints if has_folder else self._run, self._peers)

    def _start(self, state: RunState, engine: Engine, copy_bytes: float) -> None:
        self.finish_save()
        path = self.path(state.step)
        with self._explaining_failure(path):
            self._pending = self._new_save(path, state, engine, copy_bytes)
        self.awaits_verdict = True
        self.step = state.step
        self._saved_at = time.monotonic()

    def _new_save(self, path: Path, state: RunState, engine: Engine, copy_bytes: float) -> writing.Save:
        roles = [name for name, role in engine.roles.items() if role.is_saved]
        record = {
            **state.as_record(),
            **self.identity,
            "roles": roles,
            "layout": engine.layout,
            "sources": self._sources,
            "model": self.model,
        }
        parts_of = engine.state_parts if self._is_folder_shared else engine.state_on_main_process
        arrays = self._arrays_to_write(state.arrays)
        prune = functools.partial(self._prune, state.step)
        save = writing.Save(path, next(self._save_numbers), record, arrays, self._peers, prune)
        save.start(((role, part) for role in roles for part in parts_of(role)), copy_bytes)
        return save

    def _arrays_to_write(self, own: tensor_files.Arrays) -> dict[int, tensor_files.Arrays]:
        """Return arrays by the ranks that had them. Without a shared folder, the first rank writes those of all."""
        peers = self._peers
        if self._is_folder_shared:
            return {peers.rank: own}
        return peers.exchange_objects({0: own}, range(peers.size) if peers.is_main_process else ())

    @contextlib.contextmanager
    def _explaining_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except writing.WriteFailed as error:
            self.step = self._whole_step
            kept = "It has no other yet." if self.step is None else f"That of step {self.step} is whole."
            raise RunError(
                f"Cannot write the checkpoint {path} ({error}). {kept} Make room, and run the command again."
            ) from error

    def _prune(self, newest: int) -> None:
        """Delete the checkpoints beyond `checkpoint.keep`, and the unfinished steps that a sound one has passed."""
        settings = self._config.checkpoint
        for step in saved_steps(self._run)[: -settings.keep]:
            if not settings.keeps_for_good(step):
                tensor_files.remove(self.path(step), self._run)
        for path in self.path(0).parent.glob(f"{UNFINISHED}*"):
            number = path.name.removeprefix(UNFINISHED)
            if number.isdecimal() and int(number) <= newest:
                tensor_files.remove(path, self._run)
        untried.clear(self._run, up_to=newest)

    def _describe_start(self) -> None:
        self.identity = identity.of(self._config)

    def _find_newest(self) -> Record:
        """Return the record of the newest checkpoint that is whole. With none at all, it is empty."""
        notices: list[str] = []
        for step in reversed(self._peers.run_on_main_process(lambda: saved_steps(self._run))):
            try:
                record = reading.read_verified(self.path(step), self._peers, functools.partial(self._check, step))
            except DamagedCheckpoint as damage:
                notices.append(f"{self.path(step)} is damaged ({damage})")
                if self._peers.is_main_process:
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

    def _check(self, step: int, record: Record) -> None:
        if record["step"] != step:
            raise DamagedCheckpoint(f"state.json is of step {record['step']}")
        differences = list(identity.differences(record, self.identity))
        if differences:
            raise identity.different_run(self._run, differences)

    def _find_changed_keys(self) -> list[str]:
        """Return the keys that have changed since the newest checkpoint was saved."""
        return identity.changed_keys(self.record, self.identity) if self.record else []
