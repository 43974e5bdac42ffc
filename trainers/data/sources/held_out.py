"""Held-out rows are never trained on.

A file of `data.eval` is left out of the folders and globs of `data.train`, whatever its name there. Any other overlap
is refused, unless both keys are the same: then nothing is called held out. Files are compared whole: a row that two
different files both hold counts as two rows.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from trainers.config.blend import FROM_SPLIT, weighted_names, weighted_prefixes
from trainers.config.errors import ConfigError
from trainers.config.inputs import digest_of, files_of, row_files_of
from trainers.config.schema import Config, DataConfig
from trainers.data.cache import Cache
from trainers.data.readers import plain
from trainers.data.readers.streams import suffix_of
from trainers.data.sources.hub import HubSplit

log = logging.getLogger(__name__)

_FIX = "Give other data as data.eval, hold out a share with data.eval=split data.split=95,5, or set data.eval=null."


def without_held_out(data: DataConfig, files: list[Path]) -> list[Path]:
    """Return the files of one source in `data.train` that are trained on.

    Where `data.eval` has them all, all are returned, since `check_held_out` lets that pass only if none is held out.
    """
    held_out = _held_out_among(files, data)
    return [file for file in files if file not in held_out] or files


def check_held_out(config: Config, cache: Cache) -> None:
    """Refuse a run that would train on what it reports as held out, and say which files are left out for that."""
    data = config.data
    if config.command == "evaluate" or not data.eval:
        return
    if data.evaluates_on_train and config.command != "tokenize":  # whose two corpora no run would take
        return
    # To pretraining, a README is a document too.
    listing = row_files_of if config.algo.needs.includes("chat") else files_of
    sources = _local_sources(data, "train", listing)
    if data.eval == FROM_SPLIT:
        if data.split and data.split[1]:
            _check_split(data, sources, cache)
        return
    for name, files in sources.items():
        held_out = _held_out_among(files, data)
        if held_out and len(held_out) == len(files):
            raise ConfigError(f"data.eval={data.eval} holds out all of data.train={name}. {_FIX}")
        if held_out:
            others = f" and {len(held_out) - 1:,} more" if len(held_out) > 1 else ""
            log.info(f"Left out of data.train={name}, since data.eval holds it out: {min(held_out)}{others}.")
    for trained, evaluated in itertools.product(_hub_splits(data, "train"), _hub_splits(data, "eval")):
        if trained.overlaps(evaluated, cache):
            raise ConfigError(f"{evaluated.label} holds out rows of {trained.label}. {_FIX}")


def _check_split(data: DataConfig, sources: dict[str, list[Path]], cache: Cache) -> None:
    """Each source is split by itself, so what is in two could fall on both sides. The same source twice cannot."""
    groups = _alike(itertools.chain(*sources.values()), is_copy_alike=_has_many_rows)
    original = {file: group[0] for group in groups for file in group}
    distinct = {tuple(original.get(file, file) for file in files): name for name, files in sources.items()}
    places = defaultdict(list)
    for name in distinct.values():
        for file in sources[name]:
            places[original.get(file, file)].append(f"{file} of {name}")
    twice = [(found[0], found[1]) for found in places.values() if len(found) > 1]
    splits = {(one.repo, one.split): one for one in _hub_splits(data, "train")}
    twice += [(a.label, b.label) for a, b in itertools.combinations(splits.values(), 2) if a.overlaps(b, cache)]
    if twice:
        raise ConfigError(
            f"data.train has the same rows twice, in {twice[0][0]} and in {twice[0][1]}, so data.split would hold out "
            "rows that are trained on. Give them once; a weight, as in [2,a,1,b], draws a source more often."
        )


def _held_out_among(files: list[Path], data: DataConfig) -> set[Path]:
    evaluated = set(itertools.chain(*_local_sources(data, "eval", files_of).values()))
    if not evaluated:
        return set()
    groups = _alike([*files, *evaluated], is_copy_alike=lambda _: True)
    return set(files) & {file for group in groups if evaluated.intersection(group) for file in group}


def _alike(files: Iterable[Path], is_copy_alike: Callable[[Path], bool]) -> list[list[Path]]:
    """Return the groups of paths that are one file, or copies of one. Only files of equal size are read."""
    by_size = defaultdict(list)
    for file in files:
        if file.is_file() and file.stat().st_size:
            by_size[file.stat().st_size].append(file)
    by_content = defaultdict(list)
    for file in itertools.chain(*(group for group in by_size.values() if len(group) > 1)):
        digest = digest_of(str(file)) if is_copy_alike(file) else None
        by_content[digest or file.resolve()].append(file)
    return [group for group in by_content.values() if len(group) > 1]


def _has_many_rows(file: Path) -> bool:
    """A text file is one document, so a copy of it is no more than a repeated row."""
    return suffix_of(file) not in plain.SUFFIXES


def _local_sources(data: DataConfig, key: str, listing: Callable[[str], list[Path]]) -> dict[str, list[Path]]:
    if data.source == "megatron":
        return {prefix: [Path(f"{prefix}.bin")] for _, prefix in weighted_prefixes(data, key)}
    return {name: listing(name) for _, name in weighted_names(data, key) if data.source == "file"}


def _hub_splits(data: DataConfig, key: str) -> list[HubSplit]:
    found = (HubSplit.named(data, key, name) for _, name in weighted_names(data, key))
    return [one for one in found if one]
