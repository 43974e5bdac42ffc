"""best/: the model of the evaluation at which `checkpoint.best` was best, in the same form as final/.

The value to beat is in the folder's own note, so the two cannot disagree after a kill or a resume.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path

from trainers.checkpoint import atomic, training_note
from trainers.checkpoint.final import Writer
from trainers.config import objective
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.run import changes, run_folder
from trainers.run.checkpoint_record import Record, checksum

log = logging.getLogger(__name__)


class BestModel:
    """A run's best/. The model before training competes too, and of equal values the earliest wins."""

    def __init__(self, config: Config, peers: Peers, identity: Record) -> None:
        """`identity` describes this start, on the first rank."""
        assert config.checkpoint.best
        self._config = config
        self._peers = peers
        self._best = config.folder / "best"
        self._metric = config.checkpoint.best
        self._goal = config.checkpoint.best_goal or objective.known_goal(config, self._metric)
        self._has_seen_metric = False
        # Values can be compared only if all of this is the same.
        self._criterion = {"metric": self._metric, "goal": self._goal, "measure": _measure(identity)}

    def describe(self) -> str:
        """Return the plan's line."""
        extreme = "highest" if self._goal == "maximize" else "lowest"
        every = self._config.eval.every
        candidates = "" if every else ", of the first and the last only (see eval.every)"
        return f"the one with the {extreme} {self._metric}{candidates}"

    def announce(self) -> None:
        """Say which model has won, at the end of a run."""
        if self._peers.is_main_process and self._has_winner():
            note = training_note.read(self._best)
            result = f"The best {self._metric} was {note['value']:.4g}, at step {note['step']}."
            log.info(f"{result} That model is in {self._best}")

    def consider(self, step: int, evaluation: Mapping[str, float], writer: Callable[[], Writer]) -> None:
        """Export the model if this evaluation is the best so far. Every rank makes the call."""
        if self._metric not in evaluation:
            self._report_missing(step, evaluation)
            return
        self._has_seen_metric = True
        value = evaluation[self._metric]
        if not self._peers.run_on_main_process(lambda: self._is_best(value)):
            return
        with writer() as write:
            if self._peers.is_main_process:
                with self._peers.busy():
                    self._replace(write, step, value)
        self._peers.barrier()

    def _report_missing(self, step: int, evaluation: Mapping[str, float]) -> None:
        if not self._has_seen_metric and not self._peers.run_on_main_process(self._has_winner):
            names = ", ".join(evaluation) or "none, since no data is held out"
            raise ConfigError(f"checkpoint.best={self._metric} is not among the evaluation's metrics: {names}.")
        log.warning(f"The evaluation of step {step} has no {self._metric}, so it does not compete for best/.")

    def _is_best(self, value: float) -> bool:
        if math.isnan(value):
            return False
        if not self._has_winner():
            return True
        to_beat = training_note.read(self._best)["value"]
        return value > to_beat if self._goal == "maximize" else value < to_beat

    def _has_winner(self) -> bool:
        """Return whether best/ has a model that was chosen by this run's criterion."""
        return training_note.read(self._best).get("criterion") == self._criterion

    def _replace(self, write: Callable[[Path], None], step: int, value: float) -> None:
        with contextlib.ExitStack() as afterwards, atomic.creating(self._best) as partial:
            write(partial)
            files = [*atomic.files_in(partial), training_note.NAME, f"merged/{training_note.NAME}"]
            note = {"step": step, "value": value, "criterion": self._criterion, "files": files}
            training_note.write(partial, self._config, note)
            atomic.make_durable(partial)  # The old model yields its name only once the new one is on the disk.
            if self._has_winner():
                old_files = training_note.read(self._best)["files"]
                afterwards.enter_context(atomic.removing(self._best, old_files, self._config.folder))
            elif self._best.exists():
                place = run_folder.set_aside(self._config.folder, "best", [self._best])
                log.warning(f"best/ was not chosen by this {self._metric}, so it is now in {place}.")


def _measure(identity: Record) -> int:
    """Return a checksum of the keys that decide what a held-out score means. A file counts by its content."""
    settings = identity.get("settings", {}) | identity.get("contents", {})
    defaults = changes.settings(Config())  # Leaving these out keeps the checksum when a release adds a key.
    measure = {key: value for key, value in settings.items() if changes.is_among(key, changes.MEASURE)}
    return checksum({key: value for key, value in measure.items() if value != defaults.get(key)})
