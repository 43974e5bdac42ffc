"""A split of a data set on the hub, or in a folder that is laid out as one."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.inputs import files_of
from trainers.config.repo_ids import is_repo_id
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.readers import files, plain
from trainers.data.readers.parquet import read_parquet
from trainers.data.readers.streams import suffix_of

_ALL = "all"  # `datasets` takes it for the sum of all splits


@dataclass(frozen=True)
class HubSplit:
    label: str  # the setting that names it, for messages
    repo: str
    subset: str | None
    split: str  # as `datasets` takes it, such as train[:90%]+extra

    @classmethod
    def named(cls, data: DataConfig, key: str, name: str) -> "HubSplit | None":
        """Return what a name in `data.train` or `data.eval` stands for, or None if that is not on the hub."""
        label = f"data.{key}={name}"
        if data.source == "hub":
            return cls(label, str(data.repo), data.subset, name)
        repo, _, split = name.partition(":")
        is_file = suffix_of(Path(name)) in (*files.SUFFIXES, *plain.SUFFIXES) or files_of(name)
        if data.source != "file" or is_file or "/" not in repo or not is_repo_id(repo):
            return None
        return cls(label, repo, data.subset, split or ("train" if key == "train" else "test"))

    def fetch(self, cache: Cache) -> Path:
        """Return a Parquet file of its rows, which can be read with no word to the hub."""

        def download() -> Path:
            found = self._load(self.split, cache)
            sources = self._own_files() or [Path(file["filename"]) for file in found.cache_files]
            key = [self.repo, self.subset, self.split, found._fingerprint]
            return cache.derived_from(sources).file("hub", key, found.to_parquet)

        return download() if self._own_files() else cache.fetch(["data", self.repo, self.subset, self.split], download)

    def overlaps(self, other: "HubSplit", cache: Cache) -> bool:
        """Return whether the two have a row in common."""
        if self._identity() != other._identity():
            return False
        names, other_names = ({term.split("[")[0].strip() for term in one.split.split("+")} for one in (self, other))
        if self.split == other.split or _ALL in names | other_names:
            return True
        if not names & other_names:
            return False
        from datasets import ReadInstruction  # takes seconds

        lengths = self._lengths(cache)
        try:
            mine, theirs = (ReadInstruction.from_spec(one.split).to_absolute(lengths) for one in (self, other))
        except ValueError as error:
            raise ConfigError(f"Cannot read {self.label} or {other.label} ({brief(error)}).") from None
        return any(_share_rows(one, another) for one in mine for another in theirs)

    def _identity(self) -> tuple[str, str | None]:
        return str(Path(self.repo).resolve()) if self._own_files() else self.repo.lower(), self.subset

    def _own_files(self) -> list[Path]:
        return files_of(self.repo) if Path(self.repo).is_dir() else []

    def _lengths(self, cache: Cache) -> dict[str, int]:
        """Return the number of rows in each split, on which the ends of a slice depend."""

        def count() -> Path:
            lengths = self._load(None, cache).num_rows
            return cache.file("lengths", lengths, lambda path: path.write_text(json.dumps(lengths)))

        path = count() if self._own_files() else cache.fetch(["lengths", self.repo, self.subset], count)
        return json.loads(path.read_text())

    def _load(self, split: str | None, cache: Cache) -> Any:
        import datasets  # takes seconds

        options = {}
        if own := self._own_files():  # `datasets` would copy these into its own cache, for all to read.
            options["cache_dir"] = str(
                cache.derived_from(own).file("datasets", [self._identity(), os.geteuid()], Path.mkdir)
            )
        try:
            return datasets.load_dataset(self.repo, self.subset, split=split, **options)
        except Exception as error:  # the hub's client, the network and Arrow share no base class
            raise ConfigError(
                f"Cannot load {self.label}: it is no file, and the hub does not serve the split {self.split} of "
                f"{self.repo} ({brief(error)}). Check the name, data.subset and the connection."
            ) from error


def rows_digest(path: Path, name: str, cache: Cache) -> str:
    """Return a digest of the rows that `fetch` gave. The file's bytes would change with the version of Arrow."""

    def write(target: Path) -> None:
        digest = hashlib.sha256()
        for row, _ in read_parquet(path, name):
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
        target.write_text(digest.hexdigest())

    return cache.file("digests", path.name, write).read_text()


def _share_rows(one: Any, other: Any) -> bool:
    return one.splitname == other.splitname and max(one.from_, other.from_) < min(one.to, other.to)
