"""Token streams for pretraining: split, cut into windows, and blended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainers.config.blend import FROM_SPLIT, weighted_names, weighted_prefixes
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.span_tokenizer import tokenizer_key
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.vocabulary import check_id_range, check_tokenizer
from trainers.data.proportions import EVAL_PART, TRAIN_PART, furthest_behind, part_bounds
from trainers.data.stream import EpochStream
from trainers.data.tokenized.table import code_key


@dataclass(frozen=True)
class TokenWindows(Sequence[np.ndarray]):
    """A stream of tokens, cut into windows of `length` + 1.

    Each window begins with the last token of the one before, so that all tokens but the very first are predicted once.
    """

    tokens: np.ndarray
    length: int
    weight: float  # in a blend
    digest: str = ""  # of the text that the tokens were made from, if that is known

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        start = index * self.length
        return self.tokens[start : start + self.length + 1]


class BlendedWindows:
    """The endless order of windows. Each comes from the source that is furthest behind its share."""

    def __init__(self, sources: Sequence[TokenWindows], seed: int, shuffle: bool) -> None:
        self._streams = [EpochStream(source, seed + index, shuffle) for index, source in enumerate(sources)]
        self._weights = [source.weight for source in sources]
        self.counts = [0] * len(sources)  # the windows taken from each source, which is all that a resume needs

    def next(self) -> np.ndarray:
        source = furthest_behind(self._weights, self.counts)
        window = self._streams[source][self.counts[source]]
        self.counts[source] += 1
        return window


def open_corpus(
    data: DataConfig, tokenizer: Any, vocabulary: int, length: int, cache: Cache, model_folder: Path | None = None
) -> tuple[list[TokenWindows], list[TokenWindows]]:
    """Return the sources to train on, and those held out. `model_folder` is that of a trained model to go on from."""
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
                dataset = _tokenize(documents, tokenizer, cache)
                digest = documents.digest
            check_id_range(dataset, vocabulary, cache)
            if len(dataset.tokens) < 2:
                raise ConfigError(f"data.{split}={name} has a single token. Give more data.")
            for use, tokens in _apply_split(dataset, data, split).items():
                windows[use].append(TokenWindows(tokens, length, weight or len(tokens), digest))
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


def _apply_split(dataset: IndexedDataset, data: DataConfig, split: str) -> dict[str, np.ndarray]:
    """Return the tokens that a source of `data.train` or `data.eval` gives to "train" and to "eval"."""
    if split != "train" or not data.split:
        return {split: dataset.tokens}
    tokens = {"train": dataset.tokens_between(*split_range(dataset, data.split, TRAIN_PART))}
    if data.eval == FROM_SPLIT and data.split[EVAL_PART]:
        tokens["eval"] = dataset.tokens_between(*split_range(dataset, data.split, EVAL_PART))
    return tokens


def _tokenize(documents: Documents, tokenizer: Any, cache: Cache) -> IndexedDataset:
    """Return the documents' tokens from the cache, where they are written the first time."""

    def write(folder: Path) -> None:
        folder.mkdir()
        write_indexed(folder / "text", documents.sequences(tokenizer), len(tokenizer))

    key = [documents.key, tokenizer_key(tokenizer), code_key()]
    folder = cache.derived_from(documents.files).file("corpora", key, write)
    return IndexedDataset.open(folder / "text")
