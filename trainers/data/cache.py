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


@dataclasses.dataclass(frozen=True)
class Cache:
    is_preparing: bool = False  # pins what it fetches, so that later runs do not ask the hub for it
    sources: Sequence[Path] = ()  # the files from which its entries are made

    def derived_from(self, sources: Sequence[Path]) -> "Cache":
        """Return the same cache, for entries that only those may read who can read all of `sources`."""
        return dataclasses.replace(self, sources=sources)

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("TRAINERS_CACHE") or Path(HF_HOME) / "hydra-trainers").expanduser().absolute()

    def file(self, kind: str, key: Any, write: Callable[[Path], object]) -> Path:
        """The file or folder for `key`, any JSON. Of the ranks that ask at once, one writes and the rest wait."""
        path = self._path(kind, key)
        if path.exists() and not os.access(path, os.R_OK):  # It is another user's, and private.
            path = self._path(kind, [key, os.geteuid()])
        if not path.exists():
            with self._lock(path):
                if not path.exists():
                    self._publish(path, write)
        restrict(path, self.sources)  # The sources may have been made private since.
        return path

    def fetch(self, key: Any, download: Callable[[], Path]) -> Path:
        """Where `download` has put something from the hub."""
        pin = self._path("pins", key)
        if not self.is_preparing and pin.exists() and os.access(pin.read_text(), os.R_OK):
            return Path(pin.read_text())
        with self._lock(pin):  # the first rank downloads, and the others find the files there
            path = download()
            if self.is_preparing:
                self._publish(pin, lambda partial: partial.write_text(str(path)))
        return path

    def _path(self, kind: str, key: Any) -> Path:
        return self.folder / kind / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def _lock(self, path: Path) -> Iterator[None]:
        lock = FileLock(path.with_suffix(".lock"))
        with self._writing():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _publish(self, path: Path, write: Callable[[Path], object]) -> None:
        # The folder is this process's own, since some locks are local to a node, and nobody else can look into it.
        with self._writing(), tempfile.TemporaryDirectory(".partial", dir=path.parent) as private:
            partial = Path(private) / path.name
            write(partial)
            restrict(partial, self.sources)
            partial.replace(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise ConfigError(
                f"Cannot write to the cache {self.folder}: {cause}. Set TRAINERS_CACHE to another."
            ) from None
