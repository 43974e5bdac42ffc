"""A file's bytes, whatever it is compressed with."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
from xopen import xopen

from trainers.config.errors import ConfigError, brief

CHUNK_BYTES = 2**16

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)$")
# Arrow reads these. xopen lacks LZ4, and lets a zstd file claim a window of 2 GiB on every node.
_ARROW_CODECS = {".lz4": "lz4", ".zst": "zstd", ".zstd": "zstd"}


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, without that of a compression."""
    return Path(_COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix


def read_bytes(path: Path) -> Iterator[bytes]:
    """Yield the file's decompressed bytes in chunks."""
    try:
        with _open(path) as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
    except Exception as error:  # Each decompressor has its own errors, and they share no base class.
        if "Frame requires too much memory" in str(error):
            raise ConfigError(f"{path} has a window above 128 MiB. Unpack it with `zstd -d --long=31`.") from None
        raise damaged_error(path, error) from None


def damaged_error(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"{path} is damaged or cut short ({brief(error)}). Copy or save it again.")


def _open(path: Path) -> BinaryIO:
    codec = _ARROW_CODECS.get(path.suffix.lower())
    if codec:
        return pyarrow.input_stream(path.open("rb"), compression=codec)
    return xopen(path, "rb", threads=0)
