"""Text as token sequences. A row's `text` is a document, and so is a whole .txt or .md file."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.files import files_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.progress import showing_progress
from trainers.data.readers import plain
from trainers.data.readers.compression import suffix_of
from trainers.data.readers.plain import Passage
from trainers.data.row import Row
from trainers.data.sources.held_out import without_held_out
from trainers.data.sources.source import Source, joint_digest, open_files, open_source

# The most that the tokenizer takes at once, on all cores.
BATCH_PASSAGES = 512
BATCH_CHARACTERS = 2**20


class Documents:
    """The documents that one name in `data.train` or `data.eval` stands for."""

    def __init__(self, data: DataConfig, split: str, name: str, cache: Cache) -> None:
        self._label = f"data.{split}={name}"
        self._text_column = data.prompt_key or "text"
        self._sources = _open_sources(data, split, name, cache)
        self.key = [self._text_column, [source.key for source in self._sources]]
        self.files = [file for source in self._sources for file in source.files]
        self.digest = joint_digest(source.digest for source in self._sources)

    def sequences(self, tokenizer: Any) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each passage's ids, and whether it ends a document. If so it gets an EOS; no other token is added."""
        eos_id = tokenizer.eos_token_id
        if eos_id is None:
            raise ConfigError("The tokenizer has no EOS token to end documents with. Set model.tokenizer to another.")
        with showing_progress(f"Tokenizing {self._label}") as advance:
            for batch in _batched(self._passages()):
                texts = [passage.text for passage in batch]
                batch_ids = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
                for passage, ids in zip(batch, batch_ids, strict=True):
                    if passage.ends_document:
                        ids = [*ids, eos_id]
                    yield np.array(ids), passage.ends_document
                advance(len(batch))

    def _passages(self) -> Iterator[Passage]:
        for source in self._sources:
            if source.files and suffix_of(source.files[0]) in plain.SUFFIXES:
                yield from plain.read_plain(source.files[0])
            else:
                for row in source.rows():
                    yield from plain.split_document(self._read_text(row))

    def _read_text(self, row: Row) -> str:
        text = row.columns.get(self._text_column)
        if text is None and self._text_column == "text" and row.find(["question"]) and row.find(["answer"]):
            text = f"{row.columns['question']}\n{row.columns['answer']}"
        if not isinstance(text, str):
            raise ConfigError(
                f"{row.origin} has no text in `{self._text_column}`; its columns are {list(row.columns)}. "
                "Name the right one with data.prompt_key."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ConfigError(f"{row.origin}: the text is not valid Unicode. Correct the row.") from None
        return text


def _open_sources(data: DataConfig, split: str, name: str, cache: Cache) -> list[Source]:
    """Return one source for each local file, since each may be plain text or rows, or else a single source."""
    files = files_of(name) if data.source == "file" else []
    if split == "train":
        files = without_held_out(data, files)
    if not files:
        return [open_source(data, split, name, cache)]
    return [open_files(data, f"data.{split}={file}", [file]) for file in files]


def _batched(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch = []
    characters = 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if len(batch) == BATCH_PASSAGES or characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
