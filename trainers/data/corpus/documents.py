"""Text as token sequences. A row's `text` is a document, and so is a whole .txt or .md file."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.files import TEXT_SUFFIXES, files_of, suffix_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.span_tokenizer import tokenizer_key
from trainers.data.progress import showing_progress
from trainers.data.readers import plain
from trainers.data.readers.plain import Passage
from trainers.data.row import Row
from trainers.data.sources.held_out import without_held_out
from trainers.data.sources.source import Source, joint_digest, open_files, open_source
from trainers.data.tokenized.shares import Share
from trainers.data.tokenized.table import code_key
from trainers.data.workers import map_on_free_cores

# The most that the tokenizer takes at once, which is also one task of a worker.
BATCH_PASSAGES = 512
BATCH_CHARACTERS = 2**20
BATCHES_WITHOUT_WORKERS = 4  # These take less time than workers take to start.
WORKER_BYTES = 2**29  # the free memory that each worker needs


class Cursor(NamedTuple):
    """A place in the text: so many passages into one of its sources."""

    source: int
    passage: int


START = Cursor(0, 0)


class TokenBatch(NamedTuple):
    """Consecutive passages as tokens."""

    ids: np.ndarray  # [tokens]
    lengths: np.ndarray  # [passages]
    ends_document: np.ndarray  # [passages]
    end: Cursor  # where the text goes on


_TextBatch = tuple[list[Passage], Cursor]


class Documents:
    """The documents that one name in `data.train` or `data.eval` stands for."""

    def __init__(self, data: DataConfig, split: str, name: str, cache: Cache) -> None:
        self.label = f"{data.key_of(split)}={name}"
        self._workers = data.workers
        self._text_column = data.prompt_key or "text"
        self._sources = _open_sources(data, split, name, cache)
        self.key = [self._text_column, [source.key for source in self._sources]]
        self.files = [file for source in self._sources for file in source.files]
        self.digest = joint_digest(source.digest for source in self._sources)

    def prefix_keys(self, tokenizer: Any) -> list[str]:
        """Return for each source a digest of all that decides the tokens up to its end."""
        keys = [json.dumps([self._text_column, tokenizer_key(tokenizer), code_key()], sort_keys=True)]
        for source in self._sources:
            keys.append(joint_digest([keys[-1], json.dumps(source.key)]))
        return keys[1:]

    def batches(self, tokenizer: Any, start: Cursor = START, share: Share | None = None) -> Iterator[TokenBatch]:
        """Yield the tokens from `start` on, or a rank's share. Each document ends in an EOS, and gets no other."""
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer has no EOS token to end documents with. Set model.tokenizer to another.")
        encode = functools.partial(_encode, tokenizer)
        texts = _batched(self._passages(start))
        if share:
            texts = share.own(texts)
        ranks_at_work = share.on_node if share else 1
        batches = map_on_free_cores(encode, texts, self._workers, BATCHES_WITHOUT_WORKERS, WORKER_BYTES, ranks_at_work)
        with showing_progress(f"Tokenizing {f'1/{share.count} of ' if share else ''}{self.label}") as advance:
            for batch in batches:
                yield batch
                advance(len(batch.lengths))

    def _passages(self, start: Cursor) -> Iterator[tuple[Passage, Cursor]]:
        """Yield each passage with the place just after it. The sources before `start` are not read."""
        for number in range(start.source, len(self._sources)):
            skipped = start.passage if number == start.source else 0
            passages = itertools.islice(self._read_passages(self._sources[number]), skipped, None)
            for count, passage in enumerate(passages, skipped + 1):
                yield passage, Cursor(number, count)

    def _read_passages(self, source: Source) -> Iterator[Passage]:
        if source.files and suffix_of(source.files[0]) in TEXT_SUFFIXES:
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
    return [open_files(data, f"{data.key_of(split)}={file}", [file]) for file in files]


def _batched(passages: Iterable[tuple[Passage, Cursor]]) -> Iterator[_TextBatch]:
    batch = []
    characters = 0
    for passage, end in passages:
        batch.append(passage)
        characters += len(passage.text)
        if len(batch) == BATCH_PASSAGES or characters >= BATCH_CHARACTERS:
            yield batch, end
            batch = []
            characters = 0
    if batch:
        yield batch, end


def _encode(tokenizer: Any, batch: _TextBatch) -> TokenBatch:
    passages, end = batch
    texts = [passage.text for passage in passages]
    sequences = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    for passage, ids in zip(passages, sequences, strict=True):
        if passage.ends_document:
            ids.append(tokenizer.eos_token_id)
    return TokenBatch(
        ids=np.fromiter(itertools.chain.from_iterable(sequences), np.int32),
        lengths=np.array([len(ids) for ids in sequences]),
        ends_document=np.array([passage.ends_document for passage in passages]),
        end=end,
    )
