"""A file's bytes, whatever it is compressed with."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
from xopen import xopen

from trainers.config.errors import ConfigError, brief

CHUNK_BYTES = 2**16

# Arrow reads these. xopen lacks LZ4, and lets a zstd file claim a window of 2 GiB on every node.
_ARROW_CODECS = {".lz4": "lz4", ".zst": "zstd", ".zstd": "zstd"}


def read_bytes(path: Path) -> Iterator[bytes]:
    """Yield the file's decompressed bytes in chunks."""
    with open_decompressed(path) as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Yield the file as a stream. A failure to read it within the block becomes a ConfigError."""
    try:
        with path.open("rb") as raw, _decompress(raw, path.suffix.lower()) as file:
            yield file
    except ConfigError:
        raise
    except Exception as error:  # Each decompressor has its own errors, and they share no base class.
        if "Frame requires too much memory" in str(error):
            raise ConfigError(f"{path} has a window above 128 MiB. Unpack it with `zstd -d --long=31`.") from None
        raise ConfigError(f"{path} is damaged or cut short ({brief(error)}). Copy or save it again.") from None


def _decompress(file: BinaryIO, suffix: str) -> BinaryIO:
    if suffix in _ARROW_CODECS:
        return pyarrow.input_stream(file, compression=_ARROW_CODECS[suffix])
    # Given no name, xopen goes by the content. That reads a download that was unpacked and kept its .gz.
    nameless = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    return xopen(nameless, "rb", threads=0)
