"""What is fetched or computed once for each file system. All of it can be deleted, and is then made again."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from trainers.config.errors import ConfigError


@dataclass(frozen=True)
class Cache:
    is_preparing: bool = False  # pins what it fetches, so that later runs do not ask the hub for it

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("TRAINERS_CACHE") or Path(HF_HOME) / "hydra-trainers").expanduser().absolute()

    def file(self, kind: str, key: Any, write: Callable[[Path], None]) -> Path:
        """The file or folder for `key`, any JSON. Of the ranks that ask at once, one writes and the rest wait."""
        path = self._path(kind, key)
        if not path.exists():
            with self._lock(path):
                if not path.exists():
                    self._publish(path, write)
        return path

    def fetch(self, key: Any, download: Callable[[], Path]) -> Path:
        """Where `download` has put something from the hub."""
        pin = self._path("pins", key)
        if not self.is_preparing and pin.exists() and (pinned := Path(pin.read_text())).exists():
            return pinned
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
        partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")  # its own, since some locks are local to a node
        try:
            with self._writing():
                write(partial)
                partial.replace(path)
        finally:
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise ConfigError(
                f"Cannot write to the cache {self.folder}: {cause}. Set TRAINERS_CACHE to another."
            ) from None
