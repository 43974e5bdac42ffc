"""A file's bytes, whatever it is compressed with. Its first bytes tell, so a wrong suffix does no harm."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

from trainers.config.errors import ConfigError, brief

BUFFER_BYTES = 2**16

_COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4)$")
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\x0000|  \x00)", re.DOTALL)


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, without that of a compression."""
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Yield the file's decompressed bytes. Use `peek` to look ahead, since not every compression can seek."""
    try:
        with path.open("rb", BUFFER_BYTES) as file, _decompressed(file) as stream:
            if _ARCHIVE.match(stream.peek()):
                raise ConfigError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV or JSONL.")
            yield stream
    except (OSError, EOFError, zlib.error, UnicodeError, pyarrow.ArrowException) as error:
        if "Frame requires too much memory" in str(error):
            raise ConfigError(f"{path} has a window above 128 MiB. Unpack it with `zstd -d --long=31`.") from None
        raise ConfigError(f"{path} is damaged or cut short ({brief(error)}). Copy or save it again.") from None


def _decompressed(file: Any) -> contextlib.AbstractContextManager[io.BufferedReader]:
    start = file.peek()
    stream: Any
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif start.startswith(b"\xfd7zXZ\x00"):
        return _from_xz(file)
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", start):
        stream = pyarrow.CompressedInputStream(file, "bz2")
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):  # pzstd begins with a frame to skip.
        stream = pyarrow.CompressedInputStream(file, "zstd")
    elif start.startswith(b"\x04\x22\x4d\x18"):
        stream = pyarrow.CompressedInputStream(file, "lz4")
    else:
        return file
    return io.BufferedReader(stream, BUFFER_BYTES)


@contextlib.contextmanager
def _from_xz(file: Any) -> Iterator[Any]:
    import lzma  # Some builds of Python lack it.

    try:
        with io.BufferedReader(lzma.LZMAFile(file), BUFFER_BYTES) as stream:
            yield stream
    except lzma.LZMAError as error:
        raise OSError(error) from None
