"""Token streams for pretraining: opened, split, and cut into windows."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainers.config.blend import FROM_SPLIT, weighted_names, weighted_prefixes
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.span_tokenizer import tokenizer_key
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.stretches import Span
from trainers.data.corpus.vocabulary import check_id_range, check_tokenizer
from trainers.data.proportions import EVAL_PART, TRAIN_PART, part_bounds
from trainers.data.tokenized.shares import Ranks, Share, make_together
from trainers.data.tokenized.table import code_key

_PASSAGES = pa.schema({"ids": pa.list_(pa.int32()), "ends_document": pa.bool_()})


@dataclass(frozen=True)
class TokenWindows:
    """A part of a corpus, to be cut into windows of `length` targets.

    Each window also reads the token before its first target, so that all tokens but the very first are predicted once.
    """

    corpus: IndexedDataset
    bounds: Span  # of the part, among the corpus's tokens
    length: int
    weight: float  # in a blend
    name: str
    digest: str = ""  # of the text that the tokens were made from, if that is known

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        return self.corpus.tokens[slice(*self.bounds)]

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def sequences(self, targets: Span, by_document: bool) -> list[np.ndarray]:
        """Return views of the targets with the token before them, whole or cut where documents begin.

        Nothing then predicts a document's first token, and so a piece that has only one is left out.
        """
        offset, _ = self.bounds
        start = offset + targets[0] - 1
        stop = offset + targets[1]
        cuts = self.corpus.document_starts(start, stop) if by_document else []
        pieces = itertools.pairwise([start, *cuts, stop])
        return [self.corpus.tokens[first:end] for first, end in pieces if end - first > 1]


def short_names(sources: Sequence[TokenWindows]) -> list[str]:
    """Return the sources' names for metrics: as many of their paths' last parts as tell them apart."""
    paths = [source.name.strip("/").split("/") for source in sources]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]}-{number}" for number, parts in enumerate(paths, 1)]  # One is named twice.


def open_corpus(
    data: DataConfig,
    tokenizer: Any,
    vocabulary: int,
    length: int,
    cache: Cache,
    model_folder: Path | None = None,
    ranks: Ranks | None = None,
) -> tuple[list[TokenWindows], list[TokenWindows]]:
    """Return the sources to train on, and those held out. `model_folder` is that of a trained model to go on from.

    With `ranks`, each of them makes the call, and they share the tokenizing.
    """
    names_of = weighted_prefixes if data.source == "megatron" else weighted_names
    windows: dict[str, list[TokenWindows]] = {"train": [], "eval": []}
    for split in windows:
        for weight, name in names_of(data, split):
            if data.source == "megatron":
                dataset = IndexedDataset.open(name)
                check_tokenizer(dataset, tokenizer, model_folder, cache)
                digest = ""
            else:
                documents = Documents(data, split, name, cache)
                dataset = _tokenize(documents, tokenizer, cache, ranks)
                digest = documents.digest
            check_id_range(dataset, vocabulary, cache)
            if len(dataset.tokens) < 2:
                raise ConfigError(f"{data.key_of(split)}={name} has a single token. Give more data.")
            for use, (start, stop) in _apply_split(dataset, data, split).items():
                windows[use].append(TokenWindows(dataset, (start, stop), length, weight or stop - start, name, digest))
    return windows["train"], windows["eval"]


def split_range(dataset: IndexedDataset, weights: Sequence[float], part: int) -> tuple[int, int]:
    """Return where the sequences start and stop that `data.split` gives to TRAIN_PART or EVAL_PART."""
    start, stop = part_bounds(len(dataset.offsets), weights, part)
    if len(dataset.tokens_between(start, stop)) < 2:
        purpose = "to train on" if part == TRAIN_PART else "to hold out"
        raise ConfigError(
            f"Too little of data.train is left {purpose}: it has {len(dataset.offsets):,} sequences. "
            "Change data.split, or give more data."
        )
    return start, stop


def _apply_split(dataset: IndexedDataset, data: DataConfig, split: str) -> dict[str, Span]:
    """Return the bounds of the tokens that a source of `data.train` or `data.eval` gives to "train" and to "eval"."""
    if split != "train" or not data.split:
        return {split: (0, len(dataset.tokens))}
    parts = {"train": TRAIN_PART}
    if data.eval == FROM_SPLIT and data.split[EVAL_PART]:
        parts["eval"] = EVAL_PART
    bounds = {}
    for use, part in parts.items():
        start, stop = split_range(dataset, data.split, part)
        bounds[use] = (dataset.first_token(start), dataset.first_token(stop))
    return bounds


def _tokenize(documents: Documents, tokenizer: Any, cache: Cache, ranks: Ranks | None) -> IndexedDataset:
    """Return the documents' tokens from the cache, where they are written the first time."""
    key = [documents.key, tokenizer_key(tokenizer), code_key()]
    cache = cache.derived_from(documents.files)

    def cached(batches: Iterable[pa.RecordBatch]) -> Path:
        def write(folder: Path) -> None:
            folder.mkdir()
            write_indexed(folder / "text", _passages(batches), len(tokenizer))

        return cache.file("corpora", key, write)

    def encode(share: Share | None = None) -> Iterator[pa.RecordBatch]:
        for batch in documents.batches(tokenizer, share=share):
            ids = pa.ListArray.from_arrays(np.append(0, np.cumsum(batch.lengths)), batch.ids)
            yield pa.record_batch([ids, batch.ends_document], schema=_PASSAGES)

    if ranks:
        is_missing = not cache.has("corpora", key)
        make_together(
            ranks,
            cache,
            is_missing,
            lambda share: share.write(_PASSAGES, encode(share)),
            lambda share: cached(share.joined()),
        )
    return IndexedDataset.open(cached(encode()) / "text")


def _passages(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each passage's ids, and whether it ends a document."""
    for batch in batches:
        ids = batch["ids"]
        passages = np.split(ids.values.to_numpy(), ids.offsets.to_numpy()[1:-1])
        yield from zip(passages, batch["ends_document"].to_pylist(), strict=True)
