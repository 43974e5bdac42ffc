"""A split of a data set on the hub, or in a folder that is laid out as one.

`datasets` takes seconds to import, so it is imported only where it is called.
"""

import hashlib
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.files import files_of, has_data_suffix
from trainers.config.repo_ids import is_repo_id
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.readers.parquet import read_parquet

_ALL_SPLITS = "all"  # `datasets` takes this name for the sum of all splits.


@dataclass(frozen=True)
class HubSplit:
    """The arguments of `datasets.load_dataset` for one name in `data.train` or `data.eval`."""

    label: str  # the setting that names it, for messages
    repo: str
    subset: str | None
    split: str  # as `datasets` takes it, such as train[:90%]+extra

    @classmethod
    def named(cls, data: DataConfig, key: str, name: str) -> "HubSplit | None":
        """Return what a name in `data.train` or `data.eval` stands for, or None if that is not on the hub."""
        label = f"{data.key_of(key)}={name}"
        if data.source == "hub":
            return cls(label, str(data.repo), data.subset, name)
        if data.source != "file" or has_data_suffix(name) or files_of(name):
            return None
        repo, _, split = name.partition(":")
        if "/" not in repo or not is_repo_id(repo):
            return None
        default_split = "train" if key == "train" else "test"
        return cls(label, repo, data.subset, split or default_split)

    def fetch(self, cache: Cache) -> Path:
        """Return a Parquet file of its rows, which can be read without the hub."""
        local_files = self._local_files()

        def convert() -> Path:
            dataset = self._load(self.split, cache)
            sources = local_files or [Path(file["filename"]) for file in dataset.cache_files]
            key = [self.repo, self.subset, self.split, dataset._fingerprint]
            return cache.derived_from(sources).file("hub", key, dataset.to_parquet)

        if local_files:
            return convert()
        return cache.fetch(["data", self.repo, self.subset, self.split], convert)

    def overlaps(self, other: "HubSplit", cache: Cache) -> bool:
        """Return whether the two have a row in common."""
        if self._identity() != other._identity():
            return False
        names = self._split_names()
        other_names = other._split_names()
        if self.split == other.split or _ALL_SPLITS in names | other_names:
            return True
        if names.isdisjoint(other_names):
            return False

        from datasets import ReadInstruction

        lengths = self._split_lengths(cache)
        try:
            slices = ReadInstruction.from_spec(self.split).to_absolute(lengths)
            other_slices = ReadInstruction.from_spec(other.split).to_absolute(lengths)
        except ValueError as error:
            raise ConfigError(f"Cannot read {self.label} or {other.label} ({brief(error)}).") from None
        return any(_slices_overlap(a, b) for a, b in itertools.product(slices, other_slices))

    def _identity(self) -> tuple[str, str | None]:
        """Return what tells its data set from others, however the repository is spelled."""
        repo = str(Path(self.repo).resolve()) if self._local_files() else self.repo.lower()
        return repo, self.subset

    def _local_files(self) -> list[Path]:
        """Return the files of a repository that is a folder here, and none for one on the hub."""
        return files_of(self.repo) if Path(self.repo).is_dir() else []

    def _split_names(self) -> set[str]:
        """Return the splits that it draws on: train and extra for train[:90%]+extra."""
        return {term.partition("[")[0].strip() for term in self.split.split("+")}

    def _split_lengths(self, cache: Cache) -> dict[str, int]:
        """Return the number of rows in each split, on which the ends of a slice depend."""

        def count() -> Path:
            lengths = self._load(None, cache).num_rows
            return cache.file("lengths", lengths, lambda path: path.write_text(json.dumps(lengths)))

        path = count() if self._local_files() else cache.fetch(["lengths", self.repo, self.subset], count)
        return json.loads(path.read_text())

    def _load(self, split: str | None, cache: Cache) -> Any:
        import datasets

        options = {}
        local_files = self._local_files()
        if local_files:  # `datasets` would copy these into its own cache, for all to read.
            folder = cache.derived_from(local_files).file("datasets", [self._identity(), os.geteuid()], Path.mkdir)
            options["cache_dir"] = str(folder)
        try:
            return datasets.load_dataset(self.repo, self.subset, split=split, **options)
        except Exception as error:  # The errors of the hub's client, the network and Arrow share no base class.
            raise ConfigError(
                f"Cannot load {self.label}: it is no file, and the hub does not serve the split {self.split} of "
                f"{self.repo} ({brief(error)}). Check the name, data.subset and the connection."
            ) from error


def rows_digest(path: Path, name: str, cache: Cache) -> str:
    """Return a digest of the rows that `fetch` gave. The file's bytes would change with the version of Arrow."""

    def write(target: Path) -> None:
        digest = hashlib.sha256()
        for columns, _ in read_parquet(path, name):
            digest.update(json.dumps(columns, sort_keys=True, default=str).encode())
        target.write_text(digest.hexdigest())

    return cache.file("digests", ["rows", path.name], write).read_text()


def _slices_overlap(a: Any, b: Any) -> bool:
    return a.splitname == b.splitname and max(a.from_, b.from_) < min(a.to, b.to)
