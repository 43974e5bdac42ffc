"""What is fetched or computed once for each file system. All of it can be deleted, and is then made again."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from trainers.config.errors import ConfigError
from trainers.config.secrets.permissions import restrict


class CacheNotWritable(ConfigError):
    """The file system has refused an entry."""


@dataclasses.dataclass(frozen=True)
class Cache:
    """A folder of entries, each named by a hash of its key, that all ranks and runs share."""

    is_preparing: bool = False  # whether to pin what is fetched, so that later runs do not ask the hub for it
    sources: Sequence[Path] = ()  # the files from which its entries are made

    def derived_from(self, sources: Sequence[Path]) -> "Cache":
        """Return the same cache, whose entries are readable only by those who can read all of `sources`."""
        return dataclasses.replace(self, sources=sources)

    @property
    def folder(self) -> Path:
        folder = os.environ.get("TRAINERS_CACHE") or Path(HF_HOME) / "hydra-trainers"
        return Path(folder).expanduser().absolute()

    def file(self, kind: str, key: Any, write: Callable[[Path], object]) -> Path:
        """Return the file or folder for `key`, which is any JSON, and call `write` to make it if it is missing.

        Of the ranks that ask at once, one writes and the rest wait.
        """
        path = self._readable_path(kind, key)
        if not path.exists():
            with self._lock(path):
                if not path.exists():
                    self._publish(path, write)
        restrict(path, self.sources)  # The sources may have been made private since.
        return path

    def has(self, kind: str, key: Any) -> bool:
        """Return whether `file` would find the entry."""
        return self._readable_path(kind, key).exists()

    def remove(self, kind: str, key: Any) -> None:
        """Delete a file that no rank will ask for again."""
        path = self._path(kind, key)
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)

    def fetch(self, key: Any, download: Callable[[], Path]) -> Path:
        """Return the path that `download` gives, or without calling it the one that `prepare` has pinned."""
        pin = self._path("pins", key)
        if not self.is_preparing and pin.exists() and os.access(pin.read_text(), os.R_OK):
            return Path(pin.read_text())
        with self._lock(pin):  # The first rank downloads, and the others find the files there.
            path = download()
            if self.is_preparing:
                self._publish(pin, lambda partial: partial.write_text(str(path)))
        return path

    @contextlib.contextmanager
    def explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise CacheNotWritable(
                f"Cannot write to the cache {self.folder}: {cause}. Set TRAINERS_CACHE to another."
            ) from None

    def _readable_path(self, kind: str, key: Any) -> Path:
        path = self._path(kind, key)
        if path.exists() and not os.access(path, os.R_OK):  # It is another user's, and private.
            return self._path(kind, [key, os.geteuid()])
        return path

    def _path(self, kind: str, key: Any) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self.folder / kind / digest[:32]

    @contextlib.contextmanager
    def _lock(self, path: Path) -> Iterator[None]:
        lock = FileLock(path.with_suffix(".lock"))
        with self.explaining_write_errors():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _publish(self, path: Path, write: Callable[[Path], object]) -> None:
        """Write an entry in a temporary folder, and move it into place once it is whole."""
        # The folder is this process's own, since some locks are local to a node, and nobody else can look into it.
        with self.explaining_write_errors(), tempfile.TemporaryDirectory(".partial", dir=path.parent) as private:
            partial = Path(private) / path.name
            write(partial)
            restrict(partial, self.sources)
            partial.replace(path)
