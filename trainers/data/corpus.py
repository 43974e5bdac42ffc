"""Token streams for pretraining: split, cut into windows, and blended."""

import json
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
from trainers.data.chat import tokenizer_key
from trainers.data.documents import Documents
from trainers.data.indexed import Indexed, write_indexed
from trainers.data.shares import edges, furthest_behind
from trainers.data.stream import Stream
from trainers.data.table import code_key

SCAN_TOKENS = 2**26


@dataclass(frozen=True)
class Windows(Sequence[np.ndarray]):
    """Each begins with the last token of the one before, so that all but the very first are predicted once."""

    tokens: np.ndarray
    length: int
    weight: float

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def __getitem__(self, index: Any) -> Any:
        return self.tokens[range(len(self))[index] * self.length :][: self.length + 1]


class Blend:
    """Each window comes from the source that is furthest behind its share."""

    def __init__(self, sources: Sequence[Windows], seed: int, shuffle: bool) -> None:
        self._streams = [Stream(source, seed + index, shuffle) for index, source in enumerate(sources)]
        self._weights = [source.weight for source in sources]
        self.counts = [0] * len(sources)  # the place in the data

    def next(self) -> np.ndarray:
        source = furthest_behind(self._weights, self.counts)
        self.counts[source] += 1
        return self._streams[source][self.counts[source] - 1]


def open_corpus(
    data: DataConfig, tokenizer: Any, vocabulary: int, length: int, cache: Cache
) -> tuple[list[Windows], list[Windows]]:
    """The sources to train on, and those held out."""

    def windows(split: str, part: int | None) -> list[Windows]:
        if data.source == "megatron":
            sources = [(weight, Indexed.open(prefix)) for weight, prefix in weighted_prefixes(data, split)]
        else:
            sources = [
                (weight, _tokenized(Documents(data, split, name, cache), tokenizer, cache))
                for weight, name in weighted_names(data, split)
            ]
        found = []
        for weight, source in sources:
            _check_ids(source, vocabulary, cache)
            tokens = source.tokens
            if data.split and part is not None:
                tokens = source.between(*edges(len(source.offsets), data.split, part))
            found.append(Windows(tokens, length, weight or len(tokens)))
            if len(tokens) < 2:
                fix = "Give more data" if part is None else "Change data.split, or give more data"
                raise ConfigError(
                    f"Too little of data.{split} is left {'to hold out' if part else 'to train on'}: "
                    f"it has {len(source.offsets):,} sequences. {fix}."
                )
        return found

    train = windows("train", 0 if data.split else None)
    if data.eval == FROM_SPLIT:
        return train, windows("train", 1) if data.split and data.split[1] else []
    return train, windows("eval", None) if data.eval else []


def _tokenized(documents: Documents, tokenizer: Any, cache: Cache) -> Indexed:
    def write(folder: Path) -> None:
        folder.mkdir()
        write_indexed(folder / "text", documents.sequences(tokenizer), len(tokenizer))

    return Indexed.open(cache.file("corpora", [documents.key, tokenizer_key(tokenizer), code_key()], write) / "text")


def _check_ids(source: Indexed, vocabulary: int, cache: Cache) -> None:
    """It reads every token, once for each file system."""

    def scan(path: Path) -> None:
        with source.path.open("rb") as file:  # not through the map, whose pages would count as this rank's memory
            starts = range(0, len(source.tokens), SCAN_TOKENS)
            ends = [
                (int(p.min()), int(p.max()))
                for p in (np.fromfile(file, source.tokens.dtype, SCAN_TOKENS) for _ in starts)
            ]
        path.write_text(json.dumps([min(low for low, _ in ends), max(high for _, high in ends)]))

    status = source.path.stat()
    key = [str(source.path.resolve()), status.st_size, status.st_mtime_ns, source.tokens.dtype.str]
    lowest, highest = json.loads(cache.file("ids", key, scan).read_text())
    if lowest < 0:
        raise ConfigError(f"{source.path} has the token id {lowest}. Make it again.")
    if highest >= vocabulary:
        raise ConfigError(
            f"{source.path} has token id {highest:,}, and the model has {vocabulary:,} embeddings. Set model.tokenizer "
            f"to the one that made the data, or for a new model model.config.vocab_size={highest + 1} or more."
        )
