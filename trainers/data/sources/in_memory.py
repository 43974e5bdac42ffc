"""Rows that were passed to `trainers.train`. They become a file in the cache, which the workers read as any other."""

import base64
import datetime
import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image as pillow

from trainers.config.errors import ConfigError, brief
from trainers.data.cache import Cache
from trainers.data.images.decoding import as_data_url, as_shown


def store_rows(argument: str, rows: Any) -> Path:
    """Return a JSON Lines file with the rows. The same rows always get the same file, so that their run can resume."""
    _check_container(argument, rows)
    digest = hashlib.sha256()
    # Only its owner can read this file, and so only they can read the cache's copy.
    with tempfile.NamedTemporaryFile() as private:
        for index, row in enumerate(rows):
            line = _encode(f"{argument}[{index}]", row)
            digest.update(line)
            private.write(line)
        private.flush()

        def write(folder: Path) -> None:
            folder.mkdir()
            shutil.copy(private.name, folder / "rows.jsonl")

        return Cache().derived_from([Path(private.name)]).file("rows", digest.hexdigest(), write) / "rows.jsonl"


def _check_container(argument: str, rows: Any) -> None:
    if isinstance(rows, Collection) and not isinstance(rows, str | Mapping) and len(rows) == 0:
        raise ConfigError(f"`{argument}` has no rows.")
    if isinstance(rows, str | Path):
        key = "data.train" if argument == "data" else "data.eval"
        advice = f'To read a file or a hub id, use the overrides "data=file" and "{key}=...".'
    elif isinstance(rows, Mapping):
        advice = 'Of a DatasetDict, give one split, such as dataset["train"].'
    elif not hasattr(rows, "__len__"):
        advice = "Collect its rows in a list first."
    else:
        return
    raise ConfigError(
        f"`{argument}` must be a list of dicts or a datasets.Dataset, and is of type {type(rows).__name__}. {advice}"
    )


def _encode(origin: str, row: Any) -> bytes:
    if not isinstance(row, Mapping):
        raise ConfigError(f'{origin} must be a dict, such as {{"prompt": ...}}, and is of type {type(row).__name__}.')
    try:
        return json.dumps(dict(row), default=_as_json).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{origin} cannot be written as JSON ({brief(error)}). Convert or drop that column."
        ) from None


def _as_json(value: Any) -> Any:
    if isinstance(value, pillow.Image):
        return as_data_url(as_shown(value), "PNG")
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):  # An array or a scalar of NumPy or torch.
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"it has a value of type {type(value).__name__}")
