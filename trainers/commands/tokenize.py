"""`tokenize`: write text in Megatron's indexed format, for pretraining."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainers.config.blend import FROM_SPLIT
from trainers.config.corpus_files import TOKENIZER_FOLDER, vocabulary_file
from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config, DataConfig
from trainers.config.secrets.permissions import restrict
from trainers.data.cache import Cache
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.windows import split_range
from trainers.data.proportions import EVAL_PART, TRAIN_PART
from trainers.data.sources.held_out import check_held_out
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.source import ModelSource
from trainers.reporting.console import show_plan


class _CorpusFiles(NamedTuple):
    """The files that are written for one split."""

    bin: Path
    idx: Path
    vocabulary: Path

    @classmethod
    def at(cls, prefix: Path) -> "_CorpusFiles":
        tokens = prefix.with_suffix(".bin")
        return cls(tokens, prefix.with_suffix(".idx"), vocabulary_file(tokens))


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """Write the corpora and their tokenizer, and show how to train on them."""
    folder = config.folder.parent  # The job's own folder is inside the one that the user has named.
    data = config.data
    if data.source == "megatron":
        raise ConfigError("data=megatron is tokenized already. Give text, with data=file data.train=FILE.")
    if isinstance(data.train, list) or isinstance(data.eval, list):
        raise ConfigError("tokenize takes one file, folder or glob. Tokenize each part of a blend by itself.")
    splits = ["train", "eval"] if _has_eval(data) else ["train"]
    for split in splits:
        _refuse_existing(_CorpusFiles.at(folder / split))

    cache = Cache()
    check_held_out(config, cache)
    documents = {"train": Documents(data, "train", data.train, cache)}
    if "eval" in splits and data.eval == FROM_SPLIT:
        documents["eval"] = documents["train"]
    elif "eval" in splits:
        documents["eval"] = Documents(data, "eval", data.eval, cache)
    tokenizer = ModelSource(config.model, config.seed, device, cache).tokenizer

    try:
        _write_all(folder, data, documents, tokenizer)
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {error.strerror}. Make room, or choose another output_dir."
        ) from None
    show_plan({**_describe_result(folder, data, splits), **notes})


def _has_eval(data: DataConfig) -> bool:
    if data.eval and data.split:
        return bool(data.split[EVAL_PART])
    return bool(data.eval)


def _write_all(folder: Path, data: DataConfig, documents: Mapping[str, Documents], tokenizer: Any) -> None:
    """Write all into a temporary folder and then move it out, so that nothing is found half done."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tokenize-", dir=folder) as temporary:
        staging = Path(temporary)
        staged = []

        tokenizer.save_pretrained(staging / TOKENIZER_FOLDER)
        if not _is_same_tokenizer(staging / TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER):
            _refuse_existing([folder / TOKENIZER_FOLDER])
            staged.append(staging / TOKENIZER_FOLDER)

        if data.split:
            write_indexed(staging / "whole", documents["train"].sequences(tokenizer), len(tokenizer))
        for split in documents:
            if data.split:
                whole = IndexedDataset.open(staging / "whole")
                start, stop = split_range(whole, data.split, TRAIN_PART if split == "train" else EVAL_PART)
                sequences = whole.sequences(start, stop)
            else:
                sequences = documents[split].sequences(tokenizer)
            files = _write_corpus(staging / split, sequences, tokenizer, sources=documents[split].files)
            staged += [files.vocabulary, files.bin, files.idx]  # A corpus opens only once its index is there.

        _refuse_existing(folder / path.name for path in staged)  # Hours may have passed.
        for path in staged:
            path.rename(folder / path.name)


def _write_corpus(
    prefix: Path, sequences: Iterator[tuple[np.ndarray, bool]], tokenizer: Any, sources: list[Path]
) -> _CorpusFiles:
    """Write one split, readable only by those who can read its sources."""
    write_indexed(prefix, sequences, len(tokenizer))
    files = _CorpusFiles.at(prefix)
    files.vocabulary.write_text(json.dumps(tokenizer.get_vocab(), sort_keys=True))
    for path in (files.bin, files.idx):
        restrict(path, sources)
        with path.open("rb") as file:
            os.fsync(file)
    return files


def _describe_result(folder: Path, data: DataConfig, splits: list[str]) -> dict[str, str]:
    lines = {}
    overrides = ["algo=pretrain", "data=megatron"]
    for split in splits:
        prefix = folder / split
        lines[split] = f"{len(IndexedDataset.open(prefix).tokens):,} tokens in {prefix}.bin and .idx"
        overrides.append(f"data.{split}={prefix}")
    if data.split and "eval" not in splits:
        overrides.append("data.eval=null")
    lines["to train"] = " ".join(overrides)
    return lines


def _refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists already. Move it away, or choose another output_dir.")


def _is_same_tokenizer(saved: Path, other: Path) -> bool:
    """Return whether `other` holds the tokenizer that was saved, as it does where model.tokenizer names it."""

    def read(folder: Path) -> tuple[Any, Any]:
        rules = json.loads((folder / "tokenizer.json").read_bytes())
        options = json.loads((folder / "tokenizer_config.json").read_bytes())
        return rules, options["eos_token"]

    try:
        return read(saved) == read(other)
    except (OSError, ValueError, LookupError, TypeError):
        return False
