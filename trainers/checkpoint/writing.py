"""One save. Each rank copies its part to the host, and writes it while training goes on.

The files go into a hidden folder. Once every rank has reported its own, the first adds state.json and renames the
folder, so a checkpoint appears whole or not at all.
"""

import itertools
import operator
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError

from trainers.checkpoint import atomic, tensor_files, untried
from trainers.checkpoint.tensor_files import Arrays, Checksums
from trainers.config.errors import RunError, brief
from trainers.distributed.letterbox import Letterbox
from trainers.distributed.peers import Peers
from trainers.engines.state import StatePart
from trainers.run import checkpoint_record
from trainers.run.checkpoint_record import Record

RolePart = tuple[str, StatePart]


class WriteFailed(RunError):
    """The disk has refused a file, on this rank or on another."""


class Save:
    """Every rank makes one, with the same `number`. Only the first uses `record`, and calls `prune`."""

    def __init__(
        self,
        path: Path,
        number: int,
        record: Record,
        arrays: dict[int, Arrays],
        peers: Peers,
        prune: Callable[[], None],
    ) -> None:
        self._arrays = arrays  # By the ranks that had them.
        self._path = path
        self._partial = atomic.partial_of(path)
        self._record = record
        self._peers = peers
        self._prune = prune
        self._letterbox = Letterbox(peers.coordinator, number)
        self._may_prune: Future[bool] = Future()
        self._result: Future[Checksums] = Future()

    def start(self, parts: Iterable[RolePart], copy_bytes: float) -> None:
        """Return once training may change the parts. Those that exceed `copy_bytes` have been written by then."""
        self._peers.run_on_main_process(self._make_folders)
        with self._peers.busy():
            remaining = iter(parts)
            copies, has_all = _copy_to_host(remaining, copy_bytes)
            if has_all:
                self._in_thread(lambda: self._commit(self._write(_releasing(copies))))
                return
            checksums = self._write(itertools.chain(_releasing(copies), remaining))
        self._in_thread(lambda: self._commit(checksums))

    def judge(self, is_sound: bool) -> None:
        """Say once whether the weights are known to be sound. Only then do older checkpoints go."""
        self._may_prune.set_result(is_sound)

    def is_done(self) -> bool:
        return self._result.done()

    def result(self) -> Checksums:
        """Wait until a judged save has ended, and return its files' checksums on the first rank."""
        while not wait([self._result], timeout=0.25).done:
            if self._letterbox.is_waiting:  # Then it is not this rank that hangs.
                self._peers.coordinator.mark_progress()
        return self._result.result()

    def _in_thread(self, work: Callable[[], Checksums]) -> None:
        def run() -> None:
            try:
                self._result.set_result(work())
            except Exception as error:  # The main thread raises it.
                self._result.set_exception(error)

        # A worker that is aborted must not wait for it, as it would for an executor's.
        threading.Thread(target=run, daemon=True).start()

    def _make_folders(self) -> None:
        try:
            with self._peers.busy():
                remove_leftovers(self._path.parent)
            for role in self._record["roles"]:
                (self._partial / role).mkdir(parents=True)
        except OSError as error:
            raise WriteFailed(brief(error)) from error

    def _write(self, parts: Iterable[RolePart]) -> Checksums:
        peers = self._peers
        checksums: Checksums = {}
        try:
            for role, of_role in itertools.groupby(parts, key=operator.itemgetter(0)):
                numbers = itertools.count(peers.rank, peers.size)
                own = (part for _, part in of_role)
                checksums |= tensor_files.write_parts(self._partial / role, own, numbers, peers.heartbeat)
            for rank, arrays in self._arrays.items():
                checksums |= tensor_files.write_arrays(self._partial, rank, arrays, run=self._path.parent.parent)
        except Exception as error:  # Whatever it is, the other ranks must not wait for this one.
            self._letterbox.send({"error": brief(error)})
            self._abandon(error)
        return checksums

    def _commit(self, own: Checksums) -> Checksums:
        self._letterbox.send({"files": own})
        if not self._peers.is_main_process:
            error = self._letterbox.wait_for_answer()
            if error:
                raise WriteFailed(error)
            return {}

        checksums: Checksums = {}
        for letter in self._letterbox.collect():
            if "error" in letter:
                self._abandon(OSError(letter["error"]))
            checksums |= letter["files"]
        try:
            checkpoint_record.write(self._partial, self._record | {"files": checksums})
            atomic.make_file_durable(self._partial / "state.json")
            untried.mark(self._partial)
            atomic.publish(self._partial, self._path)
        except Exception as error:
            self._abandon(error)
        self._letterbox.answer(None)
        if self._may_prune.result():
            with self._peers.busy():
                self._prune()
        return checksums

    def _abandon(self, error: Exception) -> NoReturn:
        if self._peers.is_main_process:
            shutil.rmtree(self._partial, ignore_errors=True)
            self._letterbox.answer(brief(error))
        if isinstance(error, OSError | SafetensorError):
            raise WriteFailed(brief(error)) from error
        raise error


def remove_leftovers(checkpoints: Path) -> None:
    """Delete what a kill has left of checkpoints that were being written or removed."""
    for pattern in (".*step-*.partial", ".*step-*.old"):
        for stale in checkpoints.glob(pattern):
            shutil.rmtree(stale, ignore_errors=True)


def is_shared(folder: Path, peers: Peers) -> bool:
    """Return whether every rank finds a file that the first has just put into the folder."""
    if peers.size == 1:
        return True

    def leave_token() -> str:
        token = folder / f".token-{secrets.token_hex(8)}"
        token.touch()
        return token.name

    token = folder / peers.run_on_main_process(leave_token)
    is_unseen = peers.any(not token.exists())
    if peers.is_main_process:
        token.unlink()
    return not is_unseen


def _copy_to_host(parts: Iterator[RolePart], budget: float) -> tuple[list[RolePart], bool]:
    """Copy parts until they exceed the budget. Return the copies, and whether no part is left."""
    copies = []
    for role, part in parts:
        budget -= part.tensor.nbytes
        copies.append((role, part._replace(tensor=part.tensor.detach().to("cpu", copy=True))))
        if budget < 0:
            return copies, False
    return copies, True


def _releasing(copies: list[RolePart]) -> Iterator[RolePart]:
    """Yield the copies and forget them, so that each is freed once it is written."""
    copies.reverse()
    while copies:
        yield copies.pop()
