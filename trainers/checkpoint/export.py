"""final/: the trained model, with a note of the step and the formatting that it was trained with."""

import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainers.checkpoint.files import creating, settle
from trainers.checkpoint.store import Checkpoints
from trainers.config import changes, run_folder
from trainers.config.checkpoint_record import checksum
from trainers.config.schema import Config
from trainers.ranks.peers import Peers

log = logging.getLogger(__name__)

NOTE = "training.json"

# Every rank enters it, to take part in gathering the model. The first calls what it gives with an empty folder.
Writer = AbstractContextManager[Callable[[Path], None]]


def read_note(final: Path) -> dict[str, Any]:
    """Return `step`, the checksum of the `checkpoint` and the `formatting`, or nothing for any other folder."""
    try:
        return json.loads((final / NOTE).read_bytes())
    except (OSError, ValueError):
        return {}


class Export:
    """A run's final/. It is opened before the run writes anything."""

    def __init__(self, config: Config, checkpoints: Checkpoints, peers: Peers) -> None:
        self._config, self._checkpoints, self._peers = config, checkpoints, peers
        self._final = config.folder / "final"
        self._note = read_note(self._final)
        summary = run_folder.stored_summary(config.folder)
        has_ended = summary.get("status") in ("finished", "stopped")
        if not self._note and has_ended and summary["steps"] == checkpoints.step:  # Release 0.1.0 left no note.
            self._note = {"step": checkpoints.step, "checkpoint": checksum(checkpoints.files)}

    def write(self, writer: Writer) -> None:
        """Export the weights of the newest checkpoint, unless final/ has them already."""
        is_current, lacks_merged = self._peers.ask_first(self._compare)
        if is_current and not lacks_merged:
            return
        with writer as write:
            if self._peers.is_first:
                with self._peers.busy():
                    if is_current:
                        self._add_merged(write)
                    else:
                        self._replace(write)
        self._peers.wait()

    def _compare(self) -> tuple[bool, bool]:
        has_weights = any(self._final.glob("*.safetensors"))
        is_current = has_weights and self._note.get("checkpoint") == checksum(self._checkpoints.files)
        return is_current, self._config.model.lora.merge and not (self._final / "merged").exists()

    def _add_merged(self, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory(prefix=".merging-", dir=self._final) as scratch:
            self._fill(Path(scratch), write)
            settle(Path(scratch) / "merged")
            (Path(scratch) / "merged").rename(self._final / "merged")

    def _replace(self, write: Callable[[Path], None]) -> None:
        with creating(self._final) as partial:
            self._fill(partial, write)
            if self._final.exists():
                self._set_aside()

    def _fill(self, folder: Path, write: Callable[[Path], None]) -> None:
        write(folder)
        settings = changes.settings(self._config)
        # The tokenizer has the template itself.
        keys = {*changes.FORMATTING, "algo.kind", "data.max_length"} - {"data.chat_template"}
        note = {
            "step": self._checkpoints.step,
            "checkpoint": checksum(self._checkpoints.files),
            "formatting": {key: value for key, value in settings.items() if changes.is_among(key, keys)},
        }
        for model in (folder, folder / "merged"):
            if model.exists():
                (model / NOTE).write_text(json.dumps(note, indent=2) + "\n")

    def _set_aside(self) -> None:
        label = f"step-{self._note['step']}" if self._note else "export"
        place = run_folder.set_aside(self._config.folder, label, [self._final])
        if place.exists():
            log.info(f"The model that was exported before is now in {place / 'final'}.")
