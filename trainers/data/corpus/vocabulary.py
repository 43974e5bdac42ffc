"""Whether the token ids of a corpus fit the model, and mean to it what they meant when they were written."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from trainers.config.errors import ConfigError, brief
from trainers.config.inputs import tokenizer_beside, vocabulary_file
from trainers.data.cache import Cache
from trainers.data.corpus.indexed import IndexedDataset

SCAN_TOKENS = 2**24


def check_range(corpus: IndexedDataset, embeddings: int, cache: Cache) -> None:
    """Refuse an id that the model has no embedding for. This reads every token, once for each file system."""

    def scan(path: Path) -> None:
        ends = [(int(ids.min()), int(ids.max())) for ids in _scan(corpus)]
        path.write_text(json.dumps([min(low for low, _ in ends), max(high for _, high in ends)]))

    lowest, highest = json.loads(cache.file("ids", _key(corpus), scan).read_text())
    if lowest < 0:
        raise ConfigError(f"{corpus.path} has the token id {lowest}. Make it again.")
    if highest >= embeddings:
        raise ConfigError(
            f"{corpus.path} has token id {highest:,}, and the model has {embeddings:,} embeddings. Set model.tokenizer "
            f"to the one that made the data, or for a new model model.config.vocab_size={highest + 1} or more."
        )


def check_tokenizer(corpus: IndexedDataset, tokenizer: Any, model_folder: Path | None, cache: Cache) -> None:
    """Refuse a corpus that uses an id for another token than the model does. Megatron's own do not say, and pass.

    `model_folder` is that of a trained model. Its own tokenizer counts too, since its embeddings were learned for it.
    """
    written = _recorded(corpus.path)
    if not written:
        return
    read = _by_id(tokenizer.get_vocab())
    if model_folder:
        read |= _saved(model_folder, with_added_tokens=False)
    # A base model and its tuned form often differ in a few reserved tokens, which the corpus need not use.
    differing = sorted(index for index, token in written.items() if read.get(index) != token)
    if not differing:
        return

    def scan(path: Path) -> None:
        used = (ids[np.isin(ids, differing)] for ids in _scan(corpus))
        path.write_text(json.dumps(next((int(ids[0]) for ids in used if len(ids)), None)))

    index = json.loads(cache.derived_from([corpus.path]).file("ids", [_key(corpus), differing], scan).read_text())
    if index is not None:
        fix = "Run `tokenize` again with this model.path"
        if not model_folder:
            fix = f"Set model.tokenizer to {tokenizer_beside(corpus.path) or 'the one that made it'}, or tokenize again"
        meaning = repr(read[index]) if index in read else "no token"
        raise ConfigError(
            f"{corpus.path} was made with another tokenizer: its id {index} is {written[index]!r}, "
            f"which to the model is {meaning}. {fix}."
        )


def _recorded(tokens: Path) -> dict[int, str]:
    """Return the vocabulary that `tokenize` left with these tokens: their own file, or else the tokenizer's folder."""
    record = vocabulary_file(tokens)
    if not record.exists():
        folder = tokenizer_beside(tokens)
        return _saved(folder, with_added_tokens=True) if folder else {}
    try:
        return _by_id(json.loads(record.read_bytes()))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ConfigError(f"Cannot read {record} ({brief(error)}). Copy it again.") from None


def _saved(folder: Path, with_added_tokens: bool) -> dict[int, str]:
    path = folder / "tokenizer.json"
    if not path.exists():
        return {}
    try:
        return _by_id(Tokenizer.from_file(str(path)).get_vocab(with_added_tokens))
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ConfigError(f"Cannot read {path} ({brief(error)}). Copy it again.") from None


def _by_id(vocabulary: Mapping[str, int]) -> dict[int, str]:
    """Where two tokens have one id, the order makes the same one stand for it each time."""
    return {int(index): token for token, index in sorted(vocabulary.items())}


def _scan(corpus: IndexedDataset) -> Iterator[np.ndarray]:
    with corpus.path.open("rb") as file:  # not through the map, whose pages would count as this rank's memory
        for _ in range(0, len(corpus.tokens), SCAN_TOKENS):
            yield np.fromfile(file, corpus.tokens.dtype, SCAN_TOKENS)


def _key(corpus: IndexedDataset) -> list[Any]:
    status = corpus.path.stat()
    return [str(corpus.path.resolve()), status.st_size, status.st_mtime_ns, corpus.tokens.dtype.str]
