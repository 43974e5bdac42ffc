"""Megatron's indexed data: PREFIX.bin has the tokens, and PREFIX.idx where each sequence and document starts."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainers.config.errors import ConfigError

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
MAGIC, VERSION = b"MMIDIDX\0\0", 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats, and no tokens


@dataclass(frozen=True)
class IndexedDataset:
    """Mapped, and not read."""

    path: Path  # of the tokens
    tokens: np.ndarray
    offsets: np.ndarray  # of each sequence, in bytes
    documents: np.ndarray  # the number of each one's first sequence

    @classmethod
    def open(cls, prefix: str | Path) -> "IndexedDataset":
        index, path = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        try:
            with index.open("rb") as file:
                header = file.read(HEADER.size)
            size, index_size = path.stat().st_size, index.stat().st_size
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename}: {error.strerror}. Give the prefix of a .bin and an .idx."
            ) from None
        if not header.startswith(MAGIC[: len(header)]):
            raise ConfigError(f"{index} is no Megatron index: it does not begin with MMIDIDX.")
        _, version, code, count, documents = (
            HEADER.unpack(header) if len(header) == HEADER.size else (0, VERSION, 4, 0, 0)
        )
        if version != VERSION or code not in DTYPES:
            raise ConfigError(
                f"{index} has version {version} and dtype code {code}. Only version 1 with integers is read."
            )
        if index_size < (needed := HEADER.size + 12 * count + 8 * documents):
            raise ConfigError(
                f"{index} is truncated: it has {index_size:,} bytes of {needed:,}. Copy or make it again."
            )
        if not (count and size):
            raise ConfigError(f"{path} has no tokens.")
        dtype = np.dtype(DTYPES[code])
        lengths, offsets = (
            np.memmap(index, "<i4", "r", HEADER.size, count),
            np.memmap(index, "<i8", "r", HEADER.size + 4 * count, count),
        )
        if (
            size != (expected := int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize)
            or size % dtype.itemsize
            or offsets[0]
        ):
            raise ConfigError(f"{path} has {size:,} bytes, and its index says {expected:,}. Copy or make both again.")
        starts = np.memmap(index, "<i8", "r", HEADER.size + 12 * count, documents) if documents else np.zeros(0, int)
        return cls(path, np.memmap(path, dtype, "r").view(np.ndarray), offsets, starts)

    def between(self, start: int, stop: int) -> np.ndarray:
        """The tokens of those sequences."""
        edges = [
            self.offsets[i] // self.tokens.itemsize if i < len(self.offsets) else len(self.tokens)
            for i in (start, stop)
        ]
        return self.tokens[edges[0] : edges[1]]

    def sequences(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield those sequences as `write_indexed` takes them. The last one ends a document."""
        ends_document = np.isin(np.arange(start + 1, stop + 1), self.documents)
        ends_document[-1] = True
        for number, is_last in enumerate(ends_document, start):
            yield self.between(number, number + 1), bool(is_last)


def write_indexed(prefix: Path, sequences: Iterable[tuple[np.ndarray, bool]], vocabulary: int) -> None:
    """Each sequence comes with whether it ends a document."""
    code = 8 if vocabulary <= 2**16 else 4
    lengths, documents = array("i"), array("q", [0])
    with Path(f"{prefix}.bin").open("wb") as file:
        for ids, is_last in sequences:
            file.write(ids.astype(DTYPES[code]).tobytes())
            lengths.append(len(ids))
            if is_last:
                documents.append(len(lengths))
    sizes = np.array(lengths, "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(DTYPES[code]).itemsize
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(HEADER.pack(MAGIC, VERSION, code, len(sizes), len(documents)))
        file.writelines(part.tobytes() for part in (sizes, offsets, np.array(documents, "<i8")))
