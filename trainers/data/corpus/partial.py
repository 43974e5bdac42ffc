"""A corpus that is being tokenized, in files from which a killed process goes on.

Three files only grow: the tokens, each sequence's length, and whether it ends a document. A mark says how much of
them is on the disk, and where the text goes on. Whatever lies beyond it is cut off at the next start.
"""

import contextlib
import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainers.data.corpus.documents import Cursor, Documents
from trainers.data.corpus.indexed import token_dtype, write_index
from trainers.run.run_files import write_atomically

log = logging.getLogger(__name__)

COMMIT_SECONDS = 5.0  # A kill loses about this much work.
_LENGTH_DTYPE = np.dtype("<i4")


class _Mark(NamedTuple):
    """The end of a batch, in the files and in the text."""

    tokens: int
    sequences: int
    source: int
    passage: int
    key: str  # It stands for the tokenizer, and for the text's sources up to this one.


_START = _Mark(tokens=0, sequences=0, source=0, passage=0, key="")


class PartialCorpus:
    """Writes PREFIX.bin and PREFIX.idx, the same bytes however often it is stopped."""

    def __init__(self, prefix: Path, documents: Documents, tokenizer: Any) -> None:
        self._prefix = prefix
        self._documents = documents
        self._tokenizer = tokenizer
        self._keys = documents.prefix_keys(tokenizer)
        self._dtype = token_dtype(len(tokenizer))
        self._marks_path = Path(f"{prefix}.marks.json")
        self._paths = [Path(f"{prefix}.{suffix}") for suffix in ("bin", "lengths", "ends")]

    def complete(self) -> None:
        """Tokenize what is left, and write the index."""
        # The earlier mark lies in a file before the latest's. It serves if that one is mended, as for a bad row.
        earlier, latest = self._usable_marks()
        self._write_marks([earlier, latest])  # Outdated ones must be gone before the files change.
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("ab")) for path in self._paths]
            for file, size in zip(files, self._sizes(latest), strict=True):
                file.truncate(size)

            def commit() -> None:
                for file in files:
                    file.flush()
                    os.fsync(file)
                self._write_marks([earlier, latest])

            committed_at = time.monotonic()
            for batch in self._documents.batches(self._tokenizer, Cursor(latest.source, latest.passage)):
                arrays = (batch.ids.astype(self._dtype), batch.lengths.astype(_LENGTH_DTYPE), batch.ends_document)
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.tobytes())
                if batch.end.source != latest.source:
                    earlier = latest
                tokens = latest.tokens + len(batch.ids)
                sequences = latest.sequences + len(batch.lengths)
                latest = _Mark(tokens, sequences, *batch.end, key=self._keys[batch.end.source])
                if time.monotonic() - committed_at >= COMMIT_SECONDS:
                    commit()
                    committed_at = time.monotonic()
            commit()

        _, lengths_path, ends_path = self._paths
        lengths = np.fromfile(lengths_path, _LENGTH_DTYPE)
        write_index(self._prefix, lengths, np.fromfile(ends_path, bool), len(self._tokenizer))

    def _usable_marks(self) -> tuple[_Mark, _Mark]:
        """Return the last start's two marks, or in place of one that no longer holds, the one before it."""
        try:
            earlier, latest = (_Mark(**mark) for mark in json.loads(self._marks_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return _START, _START
        if latest == _START:
            return _START, _START

        label = self._documents.label
        if not self._is_on_disk(latest):
            log.warning(f"What `tokenize` had written is damaged, so {label} begins anew.")
            return _START, _START
        if not self._is_current(latest):
            latest = earlier if self._is_current(earlier) else _START
            earlier = _START
            outcome = "begins anew" if latest == _START else "goes back to before the change"
            log.warning(f"The text or the tokenizer has changed since `tokenize` was stopped, so {label} {outcome}.")
        if latest.tokens:
            log.info(f"Going on with {label}, after the {latest.tokens:,} tokens that were written before.")
        return earlier, latest

    def _is_current(self, mark: _Mark) -> bool:
        return mark.source < len(self._keys) and self._keys[mark.source] == mark.key

    def _is_on_disk(self, mark: _Mark) -> bool:
        sizes = zip(self._paths, self._sizes(mark), strict=True)
        return all(path.exists() and path.stat().st_size >= size for path, size in sizes)

    def _sizes(self, mark: _Mark) -> list[int]:
        """Return the bytes before the mark, in each of the files."""
        return [mark.tokens * self._dtype.itemsize, mark.sequences * _LENGTH_DTYPE.itemsize, mark.sequences]

    def _write_marks(self, marks: Sequence[_Mark]) -> None:
        write_atomically(self._marks_path, json.dumps([mark._asdict() for mark in marks]))
