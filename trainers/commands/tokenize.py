"""`tokenize`: write text in Megatron's indexed format, for pretraining.

All is written in a hidden folder that only its owner can enter, and moved out once it is whole. The same command goes
on from what a kill has left there.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.blend import FROM_SPLIT
from trainers.config.corpus_files import TOKENIZER_FOLDER, vocabulary_file
from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config, DataConfig
from trainers.config.secrets.permissions import restrict
from trainers.data.cache import Cache
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.partial import PartialCorpus
from trainers.data.corpus.windows import split_range
from trainers.data.proportions import EVAL_PART, TRAIN_PART
from trainers.data.sources.held_out import check_held_out
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.source import ModelSource
from trainers.reporting.console import show_plan
from trainers.run.run_files import write_atomically

STAGING = ".tokenize-partial"
_READY = "ready.json"  # It says what the staged files were made from, once all of them are whole.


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
    if not (folder / STAGING / _READY).exists():  # Otherwise they may be our own, half moved out.
        _refuse_existing_corpora(folder, splits)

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
    """Take whichever of the steps an earlier start has not."""
    staging = folder / STAGING
    ready = staging / _READY
    origin = json.dumps([data.split, {split: text.prefix_keys(tokenizer)[-1] for split, text in documents.items()}])
    if not (ready.exists() and ready.read_text() == origin):
        _refuse_existing_corpora(folder, documents)
        has_tokenizer = _has_tokenizer(folder, tokenizer)
        folder.mkdir(parents=True, exist_ok=True)
        staging.mkdir(mode=0o700, exist_ok=True)
        ready.unlink(missing_ok=True)
        shutil.rmtree(staging / TOKENIZER_FOLDER, ignore_errors=True)
        if not has_tokenizer:
            tokenizer.save_pretrained(staging / TOKENIZER_FOLDER)
        _write_corpora(staging, data, documents, tokenizer)
        write_atomically(ready, origin)
    _move_out(staging, documents)


def _write_corpora(staging: Path, data: DataConfig, documents: Mapping[str, Documents], tokenizer: Any) -> None:
    if data.split:
        PartialCorpus(staging / "whole", documents["train"], tokenizer).complete()
    for split in documents:
        if data.split:
            _copy_share(staging, data.split, split, len(tokenizer))
        else:
            PartialCorpus(staging / split, documents[split], tokenizer).complete()
        files = _CorpusFiles.at(staging / split)
        files.vocabulary.write_text(json.dumps(tokenizer.get_vocab(), sort_keys=True))
        for path in files:
            with path.open("rb") as file:
                os.fsync(file)


def _copy_share(staging: Path, shares: list[float], split: str, vocabulary: int) -> None:
    """Write a split's share of the whole corpus."""
    for stale in staging.glob(f"{split}.*"):  # A start without data.split must not go on from these.
        stale.unlink()
    whole = IndexedDataset.open(staging / "whole")
    try:
        start, stop = split_range(whole, shares, TRAIN_PART if split == "train" else EVAL_PART)
    except ConfigError:  # So little text is not worth going on from.
        shutil.rmtree(staging)
        raise
    write_indexed(staging / split, whole.sequences(start, stop), vocabulary)


def _move_out(staging: Path, documents: Mapping[str, Documents]) -> None:
    """Give the staged files their names, readable only by those who can read their sources, and remove the rest."""
    folder = staging.parent
    results = [staging / TOKENIZER_FOLDER]
    for split, text in documents.items():
        files = _CorpusFiles.at(staging / split)
        results += [files.vocabulary, files.bin, files.idx]  # A corpus opens only once its index is there.
        for path in filter(Path.exists, (files.bin, files.idx)):
            restrict(path, text.files)
    left = [path for path in results if path.exists()]
    _refuse_existing(folder / path.name for path in left)  # Hours may have passed.
    for path in left:
        path.rename(folder / path.name)

    for path in staging.iterdir():
        if path.name != _READY:  # It goes last, so that a start after a kill still comes here.
            path.unlink()
    shutil.rmtree(staging)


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


def _refuse_existing_corpora(folder: Path, splits: Iterable[str]) -> None:
    for split in splits:
        _refuse_existing(_CorpusFiles.at(folder / split))


def _has_tokenizer(folder: Path, tokenizer: Any) -> bool:
    """Return whether the folder has this tokenizer already. Anything else under that name is refused."""
    place = folder / TOKENIZER_FOLDER
    if not os.path.lexists(place):
        return False
    with tempfile.TemporaryDirectory() as saved:
        tokenizer.save_pretrained(saved)
        if not _is_same_tokenizer(Path(saved), place):
            _refuse_existing([place])
    return True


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
