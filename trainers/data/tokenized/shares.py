"""Ranks that have the same cache share the tokenizing of a source.

They are a team, which is all ranks on a shared file system, and otherwise those of one node. Of n ranks each encodes
every n-th chunk into a file of its own, and the first then joins those.
"""

import contextlib
import itertools
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.data.cache import Cache
from trainers.distributed.coordinator import StoreCoordinator

T = TypeVar("T")

ABANDONED_SECONDS = 24 * 3600  # A run that is alive writes to its shares far more often.


@dataclass(frozen=True)
class Ranks:
    """The ranks that load a source together."""

    coordinator: StoreCoordinator
    on_node: int  # This many share the cores and the memory of this rank's node.


@dataclass(frozen=True)
class Share:
    """One rank's place in its team."""

    folder: Path  # It is the team's, and private.
    index: int
    count: int
    on_node: int  # This many ranks are at work on its node.

    def own(self, chunks: Iterable[T]) -> Iterator[T]:
        return itertools.islice(chunks, self.index, None, self.count)

    def write(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        """Write the batches of this rank's chunks, until one of them or an earlier one of the team is refused."""
        number = self.index
        with pa.ipc.new_stream(str(self._file(self.index)), schema) as file:
            try:
                for batch in batches:
                    file.write_batch(batch)
                    number += self.count
                    if any(refused < number for refused in self._refused_chunks()):
                        return
            except ConfigError as error:
                (self.folder / f"refused.{number}").write_text(str(error), errors="surrogateescape")

    def joined(self) -> Iterator[pa.RecordBatch]:
        """Yield the whole team's batches in order, or raise the error of the first chunk that was refused."""
        refused = self._refused_chunks()
        if refused:
            raise ConfigError((self.folder / f"refused.{min(refused)}").read_text(errors="surrogateescape"))
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(pa.OSFile(str(self._file(index)))) for index in range(self.count)]
            for batches in itertools.zip_longest(*map(pa.ipc.open_stream, files)):
                yield from (batch for batch in batches if batch is not None)

    def _file(self, index: int) -> Path:
        return self.folder / f"share.{index}"

    def _refused_chunks(self) -> list[int]:
        return [int(path.suffix.removeprefix(".")) for path in self.folder.glob("refused.*")]


def make_together(
    ranks: Ranks,
    cache: Cache,
    is_missing: bool,
    encode: Callable[[Share], object],
    join: Callable[[Share], object],
) -> None:
    """Call `encode` on each rank whose cache lacks an entry, and then `join` on the first of each team.

    Every rank makes the call, and all raise the ConfigError of any.
    """
    coordinator = ranks.coordinator
    if not coordinator.first_of("missing" if is_missing else None):
        return
    token = coordinator.run_on_main_process(lambda: secrets.token_hex(16))

    def find_folder() -> str:
        return _team_folder(cache, token).name if is_missing else ""

    coordinator.run_on_main_process(find_folder)  # It goes first, since some locks are local to a node.
    name = _on_all(coordinator, find_folder)
    index, count = coordinator.count_off(name)
    share = Share(cache.folder / "shares" / name, index, count, ranks.on_node)
    is_first = is_missing and index == 0
    if is_first:
        _remove_abandoned(share.folder.parent)

    def write_share() -> None:
        if is_missing:
            with cache.explaining_write_errors():
                encode(share)

    try:
        _on_all(coordinator, write_share)
        _on_all(coordinator, lambda: join(share) if is_first else None)
    finally:
        if is_first:
            shutil.rmtree(share.folder, ignore_errors=True)
            cache.remove("shares", token)


def _team_folder(cache: Cache, token: str) -> Path:
    """Return the folder that the first rank to ask this cache with the token has made. Its name is like no other."""
    parent = cache.folder / "shares"
    entry = cache.file(
        "shares", token, lambda path: path.write_text(Path(tempfile.mkdtemp(".partial", dir=parent)).name)
    )
    return parent / entry.read_text()


def _remove_abandoned(shares: Path) -> None:
    """Delete the folders that killed runs have left. Those of other users cannot be entered, and stay."""
    for folder in shares.glob("*.partial"):
        with contextlib.suppress(OSError):
            last_write = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - last_write > ABANDONED_SECONDS:
                shutil.rmtree(folder)


def _on_all(coordinator: StoreCoordinator, function: Callable[[], T]) -> T:
    """Return what the function gives on this rank, once it has ended on all. All raise the ConfigError of any."""
    try:
        result = function()
    except ConfigError as error:
        coordinator.raise_if_any(str(error).encode(errors="backslashreplace").decode())  # The store takes only UTF-8.
        raise
    coordinator.raise_if_any(None)
    return result
