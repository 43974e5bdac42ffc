"""final/: the trained model, in the form that other tools load."""

import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from trainers.checkpoint import atomic, training_note
from trainers.checkpoint.manager import CheckpointManager
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.run import run_folder
from trainers.run.checkpoint_record import checksum

log = logging.getLogger(__name__)

# Every rank enters it, to take part in gathering the model. The first calls what it gives with an empty folder.
Writer = AbstractContextManager[Callable[[Path], None]]


class FinalModel:
    """A run's final/. It is opened before the run writes anything."""

    def __init__(self, config: Config, checkpoints: CheckpointManager, peers: Peers) -> None:
        self._config = config
        self._checkpoints = checkpoints
        self._peers = peers
        self._final = config.folder / "final"
        self._note = training_note.read(self._final) or self._implied_note()

    def is_current(self) -> bool:
        """Return whether final/ has the weights of the newest checkpoint."""

        def check() -> bool:
            has_weights = any(self._final.glob("*.safetensors"))
            return has_weights and self._note.get("checkpoint") == checksum(self._checkpoints.checksums)

        return self._peers.run_on_main_process(check)

    def write(self, writer: Writer) -> None:
        """Export the weights of the newest checkpoint, or of a current export only the merged model that it lacks."""
        is_current = self.is_current()
        if is_current and not self._lacks_merged():
            return
        with writer as write:
            if self._peers.is_main_process:
                with self._peers.busy():
                    if is_current:
                        self._add_merged(write)
                    else:
                        self._replace(write)
        self._peers.barrier()

    def _implied_note(self) -> training_note.Note:
        """Release 0.1.0 left no note. Its export is of the newest checkpoint if the run ended there."""
        summary = run_folder.stored_summary(self._config.folder)
        status = summary.get("status_before_queue", summary.get("status"))
        if status in ("finished", "stopped") and summary["steps"] == self._checkpoints.step:
            return self._new_note()
        return {}

    def _new_note(self) -> training_note.Note:
        return training_note.of_checkpoint(self._checkpoints.step, self._checkpoints.checksums)

    def _lacks_merged(self) -> bool:
        if not self._config.model.lora.merge:
            return False
        return not self._peers.run_on_main_process((self._final / "merged").exists)

    def _add_merged(self, write: Callable[[Path], None]) -> None:
        with atomic.scratch_at(atomic.partial_of(self._final)) as scratch:
            write(scratch)
            training_note.write(scratch, self._config, self._new_note())
            atomic.make_durable(scratch / "merged")
            shutil.move(scratch / "merged", self._final / "merged")

    def _replace(self, write: Callable[[Path], None]) -> None:
        with atomic.creating(self._final) as partial:
            write(partial)
            training_note.write(partial, self._config, self._new_note())
            if self._final.exists():
                self._set_aside()

    def _set_aside(self) -> None:
        label = f"step-{self._note['step']}" if self._note else "export"
        place = run_folder.set_aside(self._config.folder, label, [self._final])
        if (place / "final").exists():
            log.info(f"The model that was exported before is now in {place / 'final'}.")
