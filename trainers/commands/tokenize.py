"""`tokenize`: text into Megatron's format."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainers.config.blend import FROM_SPLIT
from trainers.config.errors import ConfigError, RunError
from trainers.config.inputs import TOKENIZER_FOLDER, vocabulary_file
from trainers.config.schema import Config, DataConfig
from trainers.config.secrets.permissions import restrict
from trainers.data.cache import Cache
from trainers.data.corpus.documents import Documents
from trainers.data.corpus.indexed import IndexedDataset, write_indexed
from trainers.data.corpus.windows import split_range
from trainers.data.sources.held_out import check_held_out
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.source import ModelSource
from trainers.reporting.console import show_plan


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """The job's own folder is inside the one that the user has named."""
    folder, data, cache = config.folder.parent, config.data, Cache()
    if data.source == "megatron":
        raise ConfigError("data=megatron is tokenized already. Give text, with data=file data.train=FILE.")
    if isinstance(data.train, list) or isinstance(data.eval, list):
        raise ConfigError("tokenize takes one file, folder or glob. Tokenize each part of a blend by itself.")
    has_eval = data.split[1] if data.split and data.eval else data.eval
    splits = ["train", "eval"] if has_eval else ["train"]
    _refuse_existing(path for split in splits for path in _files(folder / split))
    check_held_out(config, cache)
    texts = {"train": Documents(data, "train", data.train, cache)}
    if has_eval:
        texts["eval"] = texts["train"] if data.eval == FROM_SPLIT else Documents(data, "eval", data.eval, cache)
    tokenizer = ModelSource(config.model, config.seed, device, cache).tokenizer
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tokenize-", dir=folder) as private:
            _write(Path(private), folder, data, texts, tokenizer)
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {error.strerror}. Make room, or choose another output_dir."
        ) from None
    lines = {
        split: f"{len(IndexedDataset.open(folder / split).tokens):,} tokens in {folder / split}.bin and .idx"
        for split in splits
    }
    keys = [f"data.{split}={folder / split}" for split in splits]
    if data.split and not has_eval:
        keys.append("data.eval=null")
    show_plan({**lines, "to train": f"algo=pretrain data=megatron {' '.join(keys)}", **notes})


def _write(private: Path, folder: Path, data: DataConfig, texts: Mapping[str, Documents], tokenizer: Any) -> None:
    """Write all into `private`, and then move it to `folder`, so that nothing is found there half done."""
    written = []
    tokenizer.save_pretrained(private / TOKENIZER_FOLDER)
    if not _is_copy(private / TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER):
        _refuse_existing([folder / TOKENIZER_FOLDER])
        written.append(private / TOKENIZER_FOLDER)
    if data.split:
        write_indexed(private / "whole", texts["train"].sequences(tokenizer), len(tokenizer))
    for part, (split, documents) in enumerate(texts.items()):
        if data.split:
            whole = IndexedDataset.open(private / "whole")
            sequences = whole.sequences(*split_range(whole, data.split, part))
        else:
            sequences = documents.sequences(tokenizer)
        write_indexed(private / split, sequences, len(tokenizer))
        tokens, index, vocabulary = _files(private / split)
        vocabulary.write_text(json.dumps(tokenizer.get_vocab(), sort_keys=True))
        for path in (tokens, index):
            restrict(path, documents.files)
            with path.open("rb") as file:
                os.fsync(file)
        written += [vocabulary, tokens, index]
    _refuse_existing(folder / path.name for path in written)  # Hours may have passed.
    for path in written:
        path.rename(folder / path.name)


def _files(prefix: Path) -> tuple[Path, Path, Path]:
    tokens = prefix.with_suffix(".bin")
    return tokens, prefix.with_suffix(".idx"), vocabulary_file(tokens)


def _refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists already. Move it away, or choose another output_dir.")


def _is_copy(saved: Path, other: Path) -> bool:
    """Return whether `other` holds the tokenizer that was saved, as it does where model.tokenizer names it."""

    def read(folder: Path) -> tuple[Any, Any]:
        rules, options = (
            json.loads((folder / name).read_bytes()) for name in ("tokenizer.json", "tokenizer_config.json")
        )
        return rules, options["eos_token"]

    try:
        return read(saved) == read(other)
    except (OSError, ValueError, LookupError, TypeError):
        return False
