"""Megatron's indexed format.

PREFIX.bin holds the tokens of all sequences, one after another. PREFIX.idx holds a header, and then:

    int32 [sequences]      the length of each sequence, in tokens
    int64 [sequences]      its offset in the .bin, in bytes
    int64 [documents + 1]  the first sequence of each document, and last the number of sequences
"""

import bisect
import hashlib
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainers.config.errors import ConfigError
from trainers.run.paths import unreadable_corpus

HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
VERSION = 1
INT32_CODE = 4
UINT16_CODE = 8
DTYPES = {1: "u1", 2: "i1", 3: "<i2", INT32_CODE: "<i4", 5: "<i8", UINT16_CODE: "<u2"}  # 6 and 7 are floats.
FINGERPRINT_SAMPLES = 64
FINGERPRINT_SAMPLE_TOKENS = 256


class _Header(NamedTuple):
    magic: bytes
    version: int
    dtype_code: int
    sequences: int
    document_entries: int

    @property
    def offsets_start(self) -> int:
        return HEADER.size + 4 * self.sequences

    @property
    def documents_start(self) -> int:
        return self.offsets_start + 8 * self.sequences

    @property
    def index_bytes(self) -> int:
        return self.documents_start + 8 * self.document_entries


@dataclass(frozen=True)
class IndexedDataset:
    """A .bin and its .idx, mapped into memory and not read."""

    path: Path  # of the .bin
    tokens: np.ndarray  # [tokens]
    offsets: np.ndarray  # [sequences], in bytes
    documents: np.ndarray  # [documents + 1], each one's first sequence

    @classmethod
    def open(cls, prefix: str | Path) -> "IndexedDataset":
        """Map both files, once they are known to be whole and to belong together."""
        index_path = Path(f"{prefix}.idx")
        tokens_path = Path(f"{prefix}.bin")
        try:
            with index_path.open("rb") as file:
                header_bytes = file.read(HEADER.size)
            tokens_size = tokens_path.stat().st_size
            index_size = index_path.stat().st_size
        except OSError as error:
            raise unreadable_corpus(error.filename, error.strerror) from None

        header = _parse_header(header_bytes, index_path, index_size)
        if header.sequences == 0 or tokens_size == 0:
            raise ConfigError(f"{tokens_path} has no tokens.")
        dtype = np.dtype(DTYPES[header.dtype_code])
        lengths = np.memmap(index_path, "<i4", "r", offset=HEADER.size, shape=header.sequences)
        offsets = np.memmap(index_path, "<i8", "r", offset=header.offsets_start, shape=header.sequences)
        expected_size = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize
        if tokens_size != expected_size or tokens_size % dtype.itemsize != 0 or offsets[0] != 0:
            raise ConfigError(
                f"{tokens_path} has {tokens_size:,} bytes, and its index says {expected_size:,}. "
                "Copy or make both again."
            )

        documents = np.zeros(0, int)
        if header.document_entries:
            documents = np.memmap(index_path, "<i8", "r", offset=header.documents_start, shape=header.document_entries)
        tokens = np.memmap(tokens_path, dtype, "r").view(np.ndarray)
        return cls(tokens_path, tokens, offsets, documents)

    def tokens_between(self, start: int, stop: int) -> np.ndarray:
        """Return the tokens of the sequences from `start` up to `stop`."""
        return self.tokens[self.first_token(start) : self.first_token(stop)]

    def sequences(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield those sequences as `write_indexed` takes them. The last one ends a document."""
        ends_document = np.isin(np.arange(start + 1, stop + 1), self.documents)
        ends_document[-1] = True
        for sequence, is_last in enumerate(ends_document, start):
            yield self.tokens_between(sequence, sequence + 1), bool(is_last)

    def first_token(self, sequence: int) -> int:
        if sequence >= len(self.offsets):
            return len(self.tokens)
        return int(self.offsets[sequence]) // self.tokens.itemsize

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Return the places from `start` up to `stop` at which a document begins. Only the index is read."""
        token_bytes = self.tokens.itemsize
        # The index is not aligned, so NumPy's search would copy all of it first.
        first = bisect.bisect_left(self.offsets, start * token_bytes)
        end = bisect.bisect_left(self.offsets, stop * token_bytes, lo=first)
        sequences = np.arange(first, end)
        if len(self.documents):  # In an index that lists none, each sequence is one.
            first_document = bisect.bisect_left(self.documents, first)
            sequences = self.documents[first_document : bisect.bisect_left(self.documents, end, lo=first_document)]
        return (self.offsets[sequences] // token_bytes).tolist()

    def fingerprint(self) -> str:
        """Return a digest of the number of tokens and of evenly spaced samples, wherever and however they are kept."""
        count = len(self.tokens)
        digest = hashlib.sha256(str(count).encode())
        for sample in range(FINGERPRINT_SAMPLES):
            start = count * sample // FINGERPRINT_SAMPLES
            digest.update(self.tokens[start : start + FINGERPRINT_SAMPLE_TOKENS].astype("<i8").tobytes())
        return digest.hexdigest()[:32]


def token_dtype(vocabulary: int) -> np.dtype:
    """Return the type in which a corpus with so many kinds of token is written."""
    return np.dtype(DTYPES[_dtype_code(vocabulary)])


def write_indexed(prefix: Path, sequences: Iterable[tuple[np.ndarray, bool]], vocabulary: int) -> None:
    """Write a .bin and an .idx. Each sequence's ids come with whether it ends a document."""
    dtype = token_dtype(vocabulary)
    lengths = array("i")  # A list would take several times the memory.
    ends = array("b")
    with Path(f"{prefix}.bin").open("wb") as file:
        for ids, ends_document in sequences:
            file.write(ids.astype(dtype).tobytes())
            lengths.append(len(ids))
            ends.append(ends_document)
    write_index(prefix, np.array(lengths), np.array(ends), vocabulary)


def write_index(prefix: Path, lengths: np.ndarray, ends_document: np.ndarray, vocabulary: int) -> None:
    """Write the .idx of a .bin. Both arrays are [sequences]."""
    first_tokens = np.cumsum(lengths, dtype="<i8") - lengths
    documents = np.append(0, np.flatnonzero(ends_document) + 1)
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(HEADER.pack(MAGIC, VERSION, _dtype_code(vocabulary), len(lengths), len(documents)))
        file.write(lengths.astype("<i4").tobytes())
        file.write((first_tokens * token_dtype(vocabulary).itemsize).tobytes())
        file.write(documents.astype("<i8").tobytes())


def _dtype_code(vocabulary: int) -> int:
    return UINT16_CODE if vocabulary <= 2**16 else INT32_CODE


def _parse_header(content: bytes, path: Path, size: int) -> _Header:
    """Return the header of an index of `size` bytes, which must be as long as that says."""
    if not content.startswith(MAGIC[: len(content)]):
        raise ConfigError(f"{path} is no Megatron index: it does not begin with MMIDIDX.")
    if len(content) < HEADER.size:
        raise _truncated_error(path, size, HEADER.size)
    header = _Header(*HEADER.unpack(content))
    if header.version != VERSION or header.dtype_code not in DTYPES:
        raise ConfigError(
            f"{path} has version {header.version} and dtype code {header.dtype_code}. "
            "Only version 1 with integers is read."
        )
    if size < header.index_bytes:
        raise _truncated_error(path, size, header.index_bytes)
    return header


def _truncated_error(path: Path, size: int, expected_size: int) -> ConfigError:
    return ConfigError(f"{path} is truncated: it has {size:,} bytes of {expected_size:,}. Copy or make it again.")
