"""Text as token sequences. A row's `text` is a document, and so is a whole .txt or .md file."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.inputs import files_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.progress import showing_progress
from trainers.data.readers import plain
from trainers.data.readers.streams import suffix_of
from trainers.data.row import Row
from trainers.data.sources.held_out import without_held_out
from trainers.data.sources.source import Source, joint_digest, open_files, open_source

# The most texts and characters that the tokenizer takes at once, on all cores.
BATCH_TEXTS, BATCH_CHARACTERS = 512, 2**20

Piece = tuple[str, bool]  # with whether it ends a document


class Documents:
    def __init__(self, data: DataConfig, split: str, name: str, cache: Cache) -> None:
        self._label, self._text_key = f"data.{split}={name}", data.prompt_key or "text"
        files = files_of(name) if data.source == "file" else []
        if split == "train":
            files = without_held_out(data, files)
        self._sources = [open_files(data, f"data.{split}={file}", [file]) for file in files]
        self._sources = self._sources or [open_source(data, split, name, cache)]
        self.key = [self._text_key, [source.key for source in self._sources]]
        self.files = [file for source in self._sources for file in source.files]
        self.digest = joint_digest(source.digest for source in self._sources)

    def sequences(self, tokenizer: Any) -> Iterator[tuple[np.ndarray, bool]]:
        """With whether each ends a document, which it then does with an EOS. No other token is added."""
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer has no EOS token to end documents with. Set model.tokenizer to another.")
        with showing_progress(f"Tokenizing {self._label}") as advance:
            for batch in _batches(piece for source in self._sources for piece in self._pieces(source)):
                encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False)["input_ids"]
                for ids, (_, is_last) in zip(encoded, batch, strict=True):
                    yield np.array([*ids, tokenizer.eos_token_id] if is_last else ids), is_last
                advance(len(batch))

    def _pieces(self, source: Source) -> Iterator[Piece]:
        if source.files and suffix_of(source.files[0]) in plain.SUFFIXES:
            yield from plain.read_plain(source.files[0])
            return
        for row in source.rows():
            text = self._text(row)
            *first, last = plain.cut(text) if len(text) > plain.LONG else [text]
            yield from ((piece, False) for piece in first)
            yield last, True

    def _text(self, row: Row) -> str:
        text = row.columns.get(self._text_key)
        if text is None and self._text_key == "text" and row.find(["question"]) and row.find(["answer"]):
            text = f"{row.columns['question']}\n{row.columns['answer']}"
        if not isinstance(text, str):
            raise ConfigError(
                f"{row.origin} has no text in `{self._text_key}`; its columns are {list(row.columns)}. "
                "Name the right one with data.prompt_key."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ConfigError(f"{row.origin}: the text is not valid Unicode. Correct the row.") from None
        return text


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece[0])
        if len(batch) == BATCH_TEXTS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
