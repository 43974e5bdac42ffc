"""A checkpoint's state.json: written with a checksum, and read in any form that a release has written."""

import json
import zlib
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema.needs import with_needs
from trainers.run import changes, run_folder
from trainers.run.run_files import write_atomically

FORMAT_VERSION = 1

Record = dict[str, Any]

_REQUIRED = {"step", "algorithm", "unreported", "roles", "layout", "sources", "run", "contents", "files"}
# Release 0.1.0 named what a resume must find the same by these phrases.
_SOURCES_OF_0_1 = {
    "the number of rows": "rows",
    "the number of tokens": "tokens",
    "the fingerprint of the model": "model_fingerprint",
    "data.max_length": "max_length",
}
_TOKENIZER_SIZE_OF_0_1 = 49152  # A new model took the default tokenizer, and not that of its corpus.


class DamagedCheckpoint(Exception):
    """The checkpoint is not as it was written. The message says how."""


def checksum(values: Any) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def write(checkpoint: Path, record: Record) -> None:
    as_read = json.loads(json.dumps({"format_version": FORMAT_VERSION, **record}))  # The keys of a map become text.
    write_atomically(checkpoint / "state.json", json.dumps(as_read | {"checksum": checksum(as_read)}, indent=2))


def read(checkpoint: Path) -> Record:
    """Return the record with all of today's fields. Raises DamagedCheckpoint, or ConfigError for a later format."""
    try:
        record = json.loads((checkpoint / "state.json").read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError):
        raise DamagedCheckpoint("state.json cannot be read") from None
    if is_newer:
        raise ConfigError(f"{checkpoint} has format {record['format_version']}, from a newer hydra-trainers. Upgrade.")
    if missing := sorted(_REQUIRED - record.keys()):
        raise DamagedCheckpoint(f"state.json lacks `{missing[0]}`")
    if record.keys() == {"format_version", *_REQUIRED}:
        return _from_0_1(record, run=checkpoint.parent.parent)
    if record.pop("checksum", None) != checksum(record):
        raise DamagedCheckpoint("state.json has changed")
    return record | {"settings": with_needs(record["settings"])}


def _from_0_1(record: Record, run: Path) -> Record:
    """Its records have no checksum and no settings. Those of the run's last start stand in for them."""
    settings = changes.settings(run_folder.stored_config(run))
    target = {key: settings[key] for key in ["algo._target_"] if key in settings}
    sources = {_SOURCES_OF_0_1.get(name, name): value for name, value in record["sources"].items()}
    if "tokens" in sources and not (record["run"].get("model.path") or record["run"].get("model.tokenizer")):
        sources["tokenizer_size"] = _TOKENIZER_SIZE_OF_0_1
    return record | {
        "sources": sources,
        "run": record["run"] | target,
        "settings": settings,
        "model": {},
        "has_had_gradient": True,
        "measure_changes": [],
    }
