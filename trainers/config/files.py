"""The files behind a name in a config, and digests by which to tell whether two machines have the same."""

import glob
import hashlib
import re
from pathlib import Path

from trainers.config.errors import ConfigError

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *PARQUET_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".md")  # Such a file is one document.
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$")
_WRITERS_MARK = re.compile(r"_(SUCCESS|metadata|common_metadata)")  # of Spark and Dask

# A file up to this size is read whole. A larger one is known by its size and by evenly spaced samples.
_WHOLE_FILE_BYTES = 2**28
_WHOLE_BYTES_IN_FOLDER = 2**24
_SAMPLES = 256
_SAMPLE_BYTES = 2**14
_DIGEST_LENGTH = 16


def expanded(name: str | Path) -> Path:
    """Return the path with a leading ~ or ~USER replaced by that home folder."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise ConfigError(f"{name} begins with an unknown user's home folder. For your own, begin with ~/.") from None


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, without that of a compression."""
    return Path(_COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix


def has_data_suffix(name: str) -> bool:
    """Return whether a name is meant for a file of rows or of text, and so is no hub id."""
    return suffix_of(Path(name)) in ROW_SUFFIXES + TEXT_SUFFIXES


def files_of(pattern: str) -> list[Path]:
    """Return a file, all files under a folder that are not hidden, or the matches of a glob."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file() and not _is_hidden(file.relative_to(path)))
    if path.exists():
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def row_files_of(pattern: str) -> list[Path]:
    """Return the same files, without the notes and licences in a folder of rows."""
    files = files_of(pattern)
    if not Path(pattern).expanduser().is_dir():
        return files
    return [file for file in files if file.suffix.lower() != ".md" and not file.name.startswith("LICENSE")]


def digest_of(name: str, is_deep: bool = False) -> str | None:
    """Return a digest of a file or a folder, or None if there is none.

    Only if `is_deep` may the name be a glob, and only then do a folder's notes and inner folders count.
    """
    try:
        path = Path(name).expanduser()
        if path.is_file():
            return _file_digest(path, _WHOLE_FILE_BYTES)
        entries = files_of(name) if is_deep else sorted(path.iterdir())
        if not entries:
            return None
        files = [entry for entry in entries if entry.is_file()]
        if not is_deep:
            files = [file for file in files if not (file.name.startswith(".") or file.name.endswith(".md"))]
        listing = [(file.name, _file_digest(file, _WHOLE_BYTES_IN_FOLDER)) for file in files]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:_DIGEST_LENGTH]
    except (OSError, RuntimeError):
        return None


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") for part in relative.parts) or bool(_WRITERS_MARK.fullmatch(relative.name))


def _file_digest(path: Path, whole_bytes: int) -> str:
    """Return a digest of a regular file. Reading a pipe would use it up."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= whole_bytes:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
        digest = hashlib.sha256(str(size).encode())
        for index in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:_DIGEST_LENGTH]
