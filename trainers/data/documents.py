"""Text as token sequences. A row's `text` is a document, and so is a whole .txt or .md file."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.inputs import files_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.readers.text import encoding_of
from trainers.data.sources import Row, Source, open_source

PLAIN_TEXT = (".txt", ".md")
PIECE = 2048  # characters; a file is cut after this many at a line's end, so that `data.split` can divide it
BATCH = 512  # texts that the tokenizer takes at once, on all cores


class Documents:
    def __init__(self, data: DataConfig, split: str, name: str, cache: Cache) -> None:
        self._text_key = data.prompt_key or "text"
        names = list(map(str, files_of(name) if data.source == "file" else [])) or [name]
        self._sources = {one: open_source(data, split, one, cache) for one in names}
        self.key = [self._text_key, [source.key for source in self._sources.values()]]

    def sequences(self, tokenizer: Any) -> Iterator[tuple[np.ndarray, bool]]:
        """With whether each ends a document, which it then does with an EOS. No other token is added."""
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer has no EOS token to end documents with. Set model.tokenizer to another.")
        pieces = (piece for name, source in self._sources.items() for piece in self._pieces(name, source))
        while batch := list(itertools.islice(pieces, BATCH)):
            encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False)["input_ids"]
            for ids, (_, is_last) in zip(encoded, batch, strict=True):
                yield np.array(ids + [tokenizer.eos_token_id] * is_last), is_last

    def _pieces(self, name: str, source: Source) -> Iterator[tuple[str, bool]]:
        if name.lower().endswith(PLAIN_TEXT):
            return _cut(Path(name))
        return ((self._text(row), True) for row in source.rows())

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


def _cut(path: Path) -> Iterator[tuple[str, bool]]:
    with path.open("rb") as raw:
        encoding = encoding_of(raw)
    piece = ""
    try:
        with path.open(encoding=encoding) as file:
            for line in file:
                if len(piece) >= PIECE and not line[0].isspace():  # where tokens seldom reach across
                    yield piece, False
                    piece = ""
                piece += line
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as that.") from None
    if not piece:
        raise ConfigError(f"{path} is empty.")
    yield piece, True
