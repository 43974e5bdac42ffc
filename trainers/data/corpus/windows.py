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
from trainers.data.chat.formatter import tokenizer_key
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.vocabulary import check_range, check_tokenizer
from trainers.data.proportions import edges, furthest_behind
from trainers.data.stream import EpochStream
from trainers.data.tokenized.table import code_key


@dataclass(frozen=True)
class TokenWindows(Sequence[np.ndarray]):
    """Each begins with the last token of the one before, so that all but the very first are predicted once."""

    tokens: np.ndarray
    length: int
    weight: float
    digest: str = ""  # of the text that the tokens were made from, if that is known

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def __getitem__(self, index: Any) -> Any:
        return self.tokens[range(len(self))[index] * self.length :][: self.length + 1]


class BlendedWindows:
    """Each window comes from the source that is furthest behind its share."""

    def __init__(self, sources: Sequence[TokenWindows], seed: int, shuffle: bool) -> None:
        self._streams = [EpochStream(source, seed + index, shuffle) for index, source in enumerate(sources)]
        self._weights = [source.weight for source in sources]
        self.counts = [0] * len(sources)  # the place in the data

    def next(self) -> np.ndarray:
        source = furthest_behind(self._weights, self.counts)
        self.counts[source] += 1
        return self._streams[source][self.counts[source] - 1]


def open_corpus(
    data: DataConfig, tokenizer: Any, vocabulary: int, length: int, cache: Cache, model_folder: Path | None = None
) -> tuple[list[TokenWindows], list[TokenWindows]]:
    """Return the sources to train on, and those held out. `model_folder` is that of a trained model to go on from."""

    def open_one(split: str, name: str) -> tuple[IndexedDataset, str]:
        if data.source == "megatron":
            source = IndexedDataset.open(name)
            check_tokenizer(source, tokenizer, model_folder, cache)
            return source, ""
        documents = Documents(data, split, name, cache)
        return _tokenized(documents, tokenizer, cache.derived_from(documents.files)), documents.digest

    names_of = weighted_prefixes if data.source == "megatron" else weighted_names
    found: dict[str, list[TokenWindows]] = {"train": [], "eval": []}
    for split in found:
        for weight, name in names_of(data, split):
            source, digest = open_one(split, name)
            check_range(source, vocabulary, cache)
            if len(source.tokens) < 2:
                raise ConfigError(f"data.{split}={name} has a single token. Give more data.")
            shares = {split: source.tokens}
            if split == "train" and data.split:
                shares["train"] = source.between(*split_range(source, data.split, 0))
                if data.eval == FROM_SPLIT and data.split[1]:
                    shares["eval"] = source.between(*split_range(source, data.split, 1))
            for use, tokens in shares.items():
                found[use].append(TokenWindows(tokens, length, weight or len(tokens), digest))
    return found["train"], found["eval"]


def split_range(source: IndexedDataset, shares: Sequence[float], part: int) -> tuple[int, int]:
    """Return where the sequences start and stop that `data.split` gives to training (0) or holds out (1)."""
    start, stop = edges(len(source.offsets), shares, part)
    if len(source.between(start, stop)) < 2:
        raise ConfigError(
            f"Too little of data.train is left {'to hold out' if part else 'to train on'}: "
            f"it has {len(source.offsets):,} sequences. Change data.split, or give more data."
        )
    return start, stop


def _tokenized(documents: Documents, tokenizer: Any, cache: Cache) -> IndexedDataset:
    def write(folder: Path) -> None:
        folder.mkdir()
        write_indexed(folder / "text", documents.sequences(tokenizer), len(tokenizer))

    return IndexedDataset.open(
        cache.file("corpora", [documents.key, tokenizer_key(tokenizer), code_key()], write) / "text"
    )
