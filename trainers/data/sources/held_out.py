"""Held-out rows are never trained on.

A file of `data.eval` is left out of the folders and globs of `data.train`, whatever its name there. Any other overlap
is refused, unless both keys are the same: then nothing is called held out. Files are compared whole: a row that two
different files both hold counts as two rows. Any overlap with one of `eval.sets` is refused, so that adding a set
never changes what is trained on.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainers.config.blend import FROM_SPLIT, weighted_names, weighted_prefixes
from trainers.config.errors import ConfigError
from trainers.config.eval_sets import NamedSet, named_sets
from trainers.config.files import TEXT_SUFFIXES, digest_of, files_of, row_files_of, suffix_of
from trainers.config.schema import Config, DataConfig
from trainers.data.cache import Cache
from trainers.data.proportions import EVAL_PART
from trainers.data.sources.digests import remembered_digest
from trainers.data.sources.hub import HubSplit

log = logging.getLogger(__name__)

_FIX = "Give other data as data.eval, hold out a share with data.eval=split data.split=95,5, or set data.eval=null."


class _Unreadable(Exception):
    """A file has no digest."""


def without_held_out(data: DataConfig, files: list[Path]) -> list[Path]:
    """Return the files of one source in `data.train` that are trained on.

    Where `data.eval` has them all, all are returned, since `check_held_out` lets that pass only if none is held out.
    """
    held_out = _held_out_among(files, data)
    return [file for file in files if file not in held_out] or files


def check_held_out(config: Config, cache: Cache) -> None:
    """Refuse a run that would train on what it reports as held out, and say which files are left out for that."""
    data = config.data
    if config.command == "evaluate":
        return
    # To pretraining, a README is a document too.
    list_files = row_files_of if config.algo.needs.includes("chat") else files_of
    for named in named_sets(config):
        _check_named_set(data, named, list_files, cache)
    if not data.eval:
        return
    if data.evaluates_on_train and config.command != "tokenize":  # No run would take two equal corpora.
        return
    train_files = _files_by_source(data, "train", list_files)
    if data.eval != FROM_SPLIT:
        _check_separate_eval(data, train_files, cache)
    elif data.split and data.split[EVAL_PART]:
        _check_split(data, train_files, cache)


def _check_named_set(data: DataConfig, named: NamedSet, list_files: Callable[[str], list[Path]], cache: Cache) -> None:
    key = named.key_of("eval")
    fix = "A set is never trained on, so take it out of data.train."
    for name, files in _files_by_source(data, "train", list_files).items():
        shared = _held_out_among(without_held_out(data, files), named)
        if shared:
            raise ConfigError(f"{key} has the rows of {min(shared)}, which is in data.train={name}. {fix}")
    for trained, evaluated in itertools.product(_hub_splits(data, "train"), _hub_splits(named, "eval")):
        if trained.overlaps(evaluated, cache):
            raise ConfigError(f"{evaluated.label} has rows of {trained.label}. {fix}")


def _check_separate_eval(data: DataConfig, train_files: dict[str, list[Path]], cache: Cache) -> None:
    for name, files in train_files.items():
        held_out = _held_out_among(files, data)
        if not held_out:
            continue
        if len(held_out) == len(files):
            raise ConfigError(f"data.eval={data.eval} holds out all of data.train={name}. {_FIX}")
        others = f" and {len(held_out) - 1:,} more" if len(held_out) > 1 else ""
        log.info(f"Left out of data.train={name}, since data.eval holds it out: {min(held_out)}{others}.")

    for trained, evaluated in itertools.product(_hub_splits(data, "train"), _hub_splits(data, "eval")):
        if trained.overlaps(evaluated, cache):
            raise ConfigError(f"{evaluated.label} holds out rows of {trained.label}. {_FIX}")


def _check_split(data: DataConfig, train_files: dict[str, list[Path]], cache: Cache) -> None:
    """Refuse rows that are in two sources. Each source is split by itself, so they could fall on both sides."""
    for first, second in itertools.chain(_repeated_files(train_files), _overlapping_hub_splits(data, cache)):
        raise ConfigError(
            f"data.train has the same rows twice, in {first} and in {second}, so data.split would hold out "
            "rows that are trained on. Give them once; a weight, as in [2,a,1,b], draws a source more often."
        )


def _repeated_files(train_files: dict[str, list[Path]]) -> Iterator[tuple[str, str]]:
    """Yield two places of each file that the sources have more than once."""
    originals: dict[Path, Path] = {}
    for group in _group_duplicates(itertools.chain(*train_files.values()), counts_copies=_has_many_rows):
        originals |= dict.fromkeys(group, group[0])

    # A source that is given twice is split the same way twice, which does no harm.
    distinct_sources = {}
    for name, files in train_files.items():
        content = tuple(originals.get(file, file) for file in files)
        distinct_sources[content] = name

    places_by_original = defaultdict(list)
    for name in distinct_sources.values():
        for file in train_files[name]:
            places_by_original[originals.get(file, file)].append(f"{file} of {name}")
    for places in places_by_original.values():
        if len(places) > 1:
            yield places[0], places[1]


def _overlapping_hub_splits(data: DataConfig, cache: Cache) -> Iterator[tuple[str, str]]:
    """Yield the labels of each two different splits in `data.train` that have a row in common."""
    distinct = {(hub_split.repo, hub_split.split): hub_split for hub_split in _hub_splits(data, "train")}
    for first, second in itertools.combinations(distinct.values(), 2):
        if first.overlaps(second, cache):
            yield first.label, second.label


def _held_out_among(files: list[Path], data: DataConfig) -> set[Path]:
    """Return those of the files that `data.eval` has too, as themselves, as links or as copies."""
    eval_files = set(itertools.chain(*_files_by_source(data, "eval", files_of).values()))
    if not eval_files:
        return set()
    held_out: set[Path] = set()
    for group in _group_duplicates([*files, *eval_files], counts_copies=lambda file: True):
        if eval_files.intersection(group):
            held_out.update(group)
    return held_out.intersection(files)


def _group_duplicates(files: Iterable[Path], counts_copies: Callable[[Path], bool]) -> list[list[Path]]:
    """Return the groups of paths that lead to one file or, where `counts_copies` says so, to copies of one."""
    by_size = defaultdict(list)
    for file in files:
        if file.is_file() and file.stat().st_size > 0:
            by_size[file.stat().st_size].append(file)

    by_content = defaultdict(list)
    for same_size in by_size.values():
        if len(same_size) == 1:  # It need not be read.
            continue
        for file in same_size:
            digest = _content_digest(file) if counts_copies(file) else None
            by_content[digest or file.resolve()].append(file)
    return [group for group in by_content.values() if len(group) > 1]


def _content_digest(file: Path) -> str:
    """Return a digest of the file, which is empty if that cannot be read."""

    def compute() -> str:
        digest = digest_of(str(file))
        if not digest:
            raise _Unreadable  # That must not be remembered.
        return digest

    try:
        return remembered_digest("copies", [file], compute)
    except _Unreadable:
        return ""


def _has_many_rows(file: Path) -> bool:
    """Return False for a text file. That is one document, so a copy of it is no more than a repeated row."""
    return suffix_of(file) not in TEXT_SUFFIXES


def _files_by_source(data: DataConfig, split: str, list_files: Callable[[str], list[Path]]) -> dict[str, list[Path]]:
    """Return the local files of each name in `data.train` or `data.eval`."""
    if data.source == "megatron":
        return {prefix: [Path(f"{prefix}.bin")] for _, prefix in weighted_prefixes(data, split)}
    if data.source == "file":
        return {name: list_files(name) for _, name in weighted_names(data, split)}
    return {}


def _hub_splits(data: DataConfig, split: str) -> list[HubSplit]:
    candidates = [HubSplit.named(data, split, name) for _, name in weighted_names(data, split)]
    return [hub_split for hub_split in candidates if hub_split]
