"""A checkpoint's state.json: written with a checksum, and read in any form that a release has written."""

import json
import zlib
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema.needs import with_needs
from trainers.run import changes, run_folder
from trainers.run.run_files import write_atomically

FORMAT_VERSION = 2
TOKENIZER = "tokenizer"  # If a record's `model` has this entry, its export needs neither the data nor the algorithm.

Record = dict[str, Any]

# Release 0.1.0 wrote exactly these.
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
    """Write the record into the checkpoint's folder, with the format's version and a checksum."""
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
    missing = sorted(_REQUIRED - record.keys())
    if missing:
        raise DamagedCheckpoint(f"state.json lacks `{missing[0]}`")
    if record.keys() == {"format_version", *_REQUIRED}:
        return _from_0_1(record, run=checkpoint.parent.parent)
    if record.pop("checksum", None) != checksum(record):
        raise DamagedCheckpoint("state.json has changed")
    return record | {"settings": with_needs(record["settings"])}


def _from_0_1(record: Record, run: Path) -> Record:
    """Return a record of release 0.1.0 with today's fields. It has no settings, so the run's last ones stand in."""
    settings = changes.settings(run_folder.stored_config(run))
    identity = dict(record["run"])
    if "algo._target_" in settings:
        identity["algo._target_"] = settings["algo._target_"]
    sources = {_SOURCES_OF_0_1.get(name, name): value for name, value in record["sources"].items()}
    had_default_tokenizer = not (identity.get("model.path") or identity.get("model.tokenizer"))
    if "tokens" in sources and had_default_tokenizer:
        sources["tokenizer_size"] = _TOKENIZER_SIZE_OF_0_1
    return record | {
        "sources": sources,
        "run": identity,
        "settings": settings,
        "model": {},
        "has_had_gradient": True,
        "measure_changes": [],
    }
