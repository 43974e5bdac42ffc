"""Whether the token ids of a corpus fit the model, and mean to it what they meant when they were written."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from trainers.config.corpus_files import tokenizer_beside, vocabulary_file
from trainers.config.errors import ConfigError, brief
from trainers.data.cache import Cache
from trainers.data.corpus.indexed import IndexedDataset

SCAN_TOKENS = 2**24  # that are read at a time


def check_id_range(corpus: IndexedDataset, embeddings: int, cache: Cache) -> None:
    """Refuse an id that the model has no embedding for. This reads every token, once for each file system."""

    def write(path: Path) -> None:
        minima = []
        maxima = []
        for ids in _scan(corpus):
            minima.append(int(ids.min()))
            maxima.append(int(ids.max()))
        path.write_text(json.dumps([min(minima), max(maxima)]))

    min_id, max_id = json.loads(cache.file("ids", _cache_key(corpus), write).read_text())
    if min_id < 0:
        raise ConfigError(f"{corpus.path} has the token id {min_id}. Make it again.")
    if max_id >= embeddings:
        raise ConfigError(
            f"{corpus.path} has token id {max_id:,}, and the model has {embeddings:,} embeddings. Set model.tokenizer "
            f"to the one that made the data, or for a new model model.config.vocab_size={max_id + 1} or more."
        )


def check_tokenizer(corpus: IndexedDataset, tokenizer: Any, model_folder: Path | None, cache: Cache) -> None:
    """Refuse a corpus that uses an id for another token than the model does. Megatron's own do not say, and pass.

    `model_folder` is that of a trained model. Its own tokenizer counts too, since its embeddings were learned for it.
    """
    corpus_tokens = _recorded_vocabulary(corpus.path)
    if not corpus_tokens:
        return
    model_tokens = _tokens_by_id(tokenizer.get_vocab())
    if model_folder:
        model_tokens |= _saved_vocabulary(model_folder, with_added_tokens=False)

    # A base model and its tuned form often differ in a few reserved tokens, which the corpus need not use.
    differing = sorted(token_id for token_id, token in corpus_tokens.items() if model_tokens.get(token_id) != token)
    token_id = _first_used(corpus, differing, cache) if differing else None
    if token_id is None:
        return

    if model_folder:
        fix = "Run `tokenize` again with this model.path"
    else:
        fix = f"Set model.tokenizer to {tokenizer_beside(corpus.path) or 'the one that made it'}, or tokenize again"
    meaning = repr(model_tokens[token_id]) if token_id in model_tokens else "no token"
    raise ConfigError(
        f"{corpus.path} was made with another tokenizer: its id {token_id} is {corpus_tokens[token_id]!r}, "
        f"which to the model is {meaning}. {fix}."
    )


def _first_used(corpus: IndexedDataset, candidates: list[int], cache: Cache) -> int | None:
    """Return the first of the corpus's tokens that is among the candidates, or None."""

    def find() -> int | None:
        for ids in _scan(corpus):
            used = ids[np.isin(ids, candidates)]
            if len(used) > 0:
                return int(used[0])
        return None

    key = [_cache_key(corpus), candidates]
    entry = cache.derived_from([corpus.path]).file("ids", key, lambda path: path.write_text(json.dumps(find())))
    return json.loads(entry.read_text())


def _recorded_vocabulary(tokens_path: Path) -> dict[int, str]:
    """Return the vocabulary that `tokenize` left with these tokens: their own file, or else the tokenizer's folder."""
    path = vocabulary_file(tokens_path)
    if not path.exists():
        folder = tokenizer_beside(tokens_path)
        return _saved_vocabulary(folder, with_added_tokens=True) if folder else {}
    try:
        return _tokens_by_id(json.loads(path.read_bytes()))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ConfigError(f"Cannot read {path} ({brief(error)}). Copy it again.") from None


def _saved_vocabulary(folder: Path, with_added_tokens: bool) -> dict[int, str]:
    path = folder / "tokenizer.json"
    if not path.exists():
        return {}
    try:
        return _tokens_by_id(Tokenizer.from_file(str(path)).get_vocab(with_added_tokens))
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ConfigError(f"Cannot read {path} ({brief(error)}). Copy it again.") from None


def _tokens_by_id(vocabulary: Mapping[str, int]) -> dict[int, str]:
    # Where two tokens have one id, sorting makes the same one stand for it each time.
    return {int(token_id): token for token, token_id in sorted(vocabulary.items())}


def _scan(corpus: IndexedDataset) -> Iterator[np.ndarray]:
    """Yield all tokens in blocks. They are read from the file, since mapped pages would count as this rank's memory."""
    with corpus.path.open("rb") as file:
        for _ in range(0, len(corpus.tokens), SCAN_TOKENS):
            yield np.fromfile(file, corpus.tokens.dtype, SCAN_TOKENS)


def _cache_key(corpus: IndexedDataset) -> list[Any]:
    status = corpus.path.stat()
    return [str(corpus.path.resolve()), status.st_size, status.st_mtime_ns, corpus.tokens.dtype.str]
