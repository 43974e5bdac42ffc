"""Where rows come from: the embedded task, the hub, or a JSONL file."""

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import DataConfig
from trainers.data.arithmetic import arithmetic


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    origin: str  # where the user finds it, for messages

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of `keys` that has a value here."""
        return next((key for key in keys if self.columns.get(key) is not None), None)


def source_name(data: DataConfig) -> str:
    return {"file": data.train, "hub": str(data.repo)}.get(data.source, data.source)


def read_rows(data: DataConfig, split: str) -> list[Row]:
    """The rows of `data.train` or `data.eval`, as `split` names the key."""
    key, name = f"data.{split}", getattr(data, split)
    if data.source == "file":
        rows = list(_jsonl(Path(name).expanduser(), key))
    elif data.source == "hub":
        rows = _numbered(_hub(data, name, key), f"{data.repo} {name}")
    else:
        rows = _numbered(arithmetic(name), f"arithmetic {name}")
    if not rows:
        raise ConfigError(f"{key}={name} has no rows.")
    return rows


def _numbered(records: Iterable[dict[str, Any]], name: str) -> list[Row]:
    return [Row(record, f"{name}, row {number}") for number, record in enumerate(records, 1)]


def _hub(data: DataConfig, split: str, key: str) -> Iterable[dict[str, Any]]:
    import datasets  # takes seconds

    try:
        return datasets.load_dataset(data.repo, data.subset, split=split)
    except Exception as error:  # the hub's client, the network and Arrow share no base class
        raise ConfigError(
            f"Cannot load {key}={split} of {data.repo} ({brief(error)}). "
            "Check the connection to the hub, or read a JSONL file with data=file data.train=FILE."
        ) from error


def _jsonl(path: Path, key: str) -> Iterator[Row]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {key}={path}: {error.strerror}. Give the path of a JSONL file.") from None
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line_number} is not UTF-8 text. Save it as UTF-8 JSONL.") from None
    # Not splitlines(): that also breaks at characters which JSON allows inside a string.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            yield Row(_json_object(line, origin), origin)


def _json_object(line: str, origin: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
        raise ConfigError(f"{origin} is not valid JSON ({cause}). Write one object on each line.") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{origin} is not a JSON object. Write one {{...}} on each line.")
    return record
