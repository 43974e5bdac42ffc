"""training.json: what an exported model says of the run that it came from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainers.config.schema import Config
from trainers.config.schema.needs import with_needs
from trainers.run import changes, run_folder
from trainers.run.checkpoint_record import checksum

NAME = "training.json"

Note = dict[str, Any]


def of_checkpoint(step: int | None, checksums: Mapping[str, int]) -> Note:
    """Return the fields that tell which checkpoint a model has the weights of."""
    return {"step": step, "checkpoint": checksum(checksums)}


def write(model: Path, config: Config, fields: Note) -> None:
    """Give an export, and the merged model within it, these fields and the formatting that it was trained with."""
    note = fields | {"formatting": _formatting(changes.settings(config))}
    for folder in (model, model / "merged"):
        if folder.exists():
            (folder / NAME).write_text(json.dumps(note, indent=2) + "\n")


def read(model: Path) -> Note:
    """Return a model's note, which is empty if the folder is not an export."""
    try:
        return json.loads((model / NAME).read_bytes())
    except (OSError, ValueError):
        return {}


def formatting_of(model: Path) -> changes.Settings:
    """Return the settings that an exported model's rows were formatted with, but for the template, which it holds."""
    note = read(model)
    if note:
        return with_needs(note["formatting"])
    # Release 0.1.0 left no note, so the run's config tells, for as long as the export is beside it.
    final = model.parent if model.name == "merged" else model
    if final.name != "final":
        return {}
    return _formatting(changes.settings(run_folder.stored_config(final.parent)))


def _formatting(settings: changes.Settings) -> changes.Settings:
    keys = {*changes.FORMATTING, "algo.needs.rows", "data.max_length"}
    formatting = {key: value for key, value in settings.items() if changes.is_among(key, keys)}
    # The export's tokenizer holds the template. It cannot hold the choice to use none.
    template = formatting.get("data.chat_template")
    if template is not None and str(template).lower() not in ("none", "false"):
        del formatting["data.chat_template"]
    return formatting
