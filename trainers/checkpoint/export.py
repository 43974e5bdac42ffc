"""final/: the trained model, with a note of the step and the formatting that it was trained with."""

import json
import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainers.checkpoint.files import creating, scratch_for, settle
from trainers.checkpoint.manager import Checkpoints
from trainers.config.schema import Config
from trainers.config.schema.needs import with_needs
from trainers.distributed.peers import Peers
from trainers.run import changes, run_folder
from trainers.run.checkpoint_record import checksum

log = logging.getLogger(__name__)

NOTE = "training.json"

# Every rank enters it, to take part in gathering the model. The first calls what it gives with an empty folder.
Writer = AbstractContextManager[Callable[[Path], None]]


def read_note(final: Path) -> dict[str, Any]:
    """Return `step`, the checksum of the `checkpoint` and the `formatting`. Any other folder has none of them."""
    try:
        return json.loads((final / NOTE).read_bytes())
    except (OSError, ValueError):
        return {}


def formatting_of(model: Path) -> changes.Settings:
    """Return the settings that an exported model's rows were formatted with, but for the template, which it holds."""
    if note := read_note(model):
        return with_needs(note["formatting"])
    final = model.parent if model.name == "merged" else model
    # Release 0.1.0 left no note, so the run's config tells, for as long as the export is beside it.
    return _formatting(changes.settings(run_folder.stored_config(final.parent))) if final.name == "final" else {}


def _formatting(settings: changes.Settings) -> changes.Settings:
    keys = {*changes.FORMATTING, "algo.needs.rows", "data.max_length"}
    formatting = {key: value for key, value in settings.items() if changes.is_among(key, keys)}
    if str(formatting.get("data.chat_template")).lower() not in ("none", "false"):
        formatting.pop("data.chat_template")
    return formatting


class Export:
    """A run's final/. It is opened before the run writes anything."""

    def __init__(self, config: Config, checkpoints: Checkpoints, peers: Peers) -> None:
        self._config, self._checkpoints, self._peers = config, checkpoints, peers
        self._final = config.folder / "final"
        self._note = read_note(self._final)
        summary = run_folder.stored_summary(config.folder)
        has_ended = summary.get("status_before_queue", summary.get("status")) in ("finished", "stopped")
        if not self._note and has_ended and summary["steps"] == checkpoints.step:  # Release 0.1.0 left no note.
            self._note = {"step": checkpoints.step, "checkpoint": checksum(checkpoints.files)}

    def is_current(self) -> bool:
        """Return whether final/ has the weights of the newest checkpoint."""

        def on_first_rank() -> bool:
            has_weights = any(self._final.glob("*.safetensors"))
            return has_weights and self._note.get("checkpoint") == checksum(self._checkpoints.files)

        return self._peers.run_on_main_process(on_first_rank)

    def write(self, writer: Writer) -> None:
        """Export the weights of the newest checkpoint, or of a current export only the merged model that it lacks."""
        is_current = self.is_current()
        lacks_merged = self._config.model.lora.merge and not self._peers.run_on_main_process(
            (self._final / "merged").exists
        )
        if is_current and not lacks_merged:
            return
        with writer as write:
            if self._peers.is_main_process:
                with self._peers.busy():
                    if is_current:
                        self._add_merged(write)
                    else:
                        self._replace(write)
        self._peers.barrier()

    def _add_merged(self, write: Callable[[Path], None]) -> None:
        with scratch_for(self._final) as scratch:
            self._fill(scratch, write)
            settle(scratch / "merged")
            shutil.move(scratch / "merged", self._final / "merged")

    def _replace(self, write: Callable[[Path], None]) -> None:
        with creating(self._final) as partial:
            self._fill(partial, write)
            if self._final.exists():
                self._set_aside()

    def _fill(self, folder: Path, write: Callable[[Path], None]) -> None:
        write(folder)
        note = {
            "step": self._checkpoints.step,
            "checkpoint": checksum(self._checkpoints.files),
            "formatting": _formatting(changes.settings(self._config)),
        }
        for model in (folder, folder / "merged"):
            if model.exists():
                (model / NOTE).write_text(json.dumps(note, indent=2) + "\n")

    def _set_aside(self) -> None:
        label = f"step-{self._note['step']}" if self._note else "export"
        place = run_folder.set_aside(self._config.folder, label, [self._final, self._final.with_name("report.html")])
        if (place / "final").exists():
            log.info(f"The model that was exported before is now in {place / 'final'}.")
