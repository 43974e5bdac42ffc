"""Starts, watches and stops the workers of one node."""

import contextlib
import dataclasses
import functools
import math
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from trainers.config.errors import Crash
from trainers.run import signals
from trainers.run.handoff import Failure, Mailbox

ABORT_SECONDS = 5  # For the workers to close their logs in, once one has failed.
WORKER = ("-m", "trainers.worker")


def command(
    python: str, nodes: int, index: int | str, devices: int | str | None, address: str, port: int | str
) -> list[str]:
    """Return torchrun's command line. A dry run passes placeholders for what only the nodes can tell.

    The rendezvous is static: the first node has rank 0, and no hostname is looked up.
    """
    options = [
        f"--nnodes={nodes}",
        f"--node-rank={index}",
        f"--nproc-per-node={devices}",
        f"--master-addr={address}",
        f"--master-port={port}",
    ]
    return [python, "-m", "trainers.distributed.torchrun", *options, *WORKER]


def is_needed(nodes: int, devices: int | None) -> bool:
    """Return whether a job's workers are started by torchrun. A lone one does not wait for that to import torch."""
    return (nodes, devices) != (1, 1)


def lone_worker_variables(address: str, port: int) -> dict[str, str]:
    """Return what torchrun would have told a lone worker, which opens the store itself."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    return ranks | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


class Workers:
    """The workers under one torchrun, or one worker alone. They are signalled directly, and killed if they are late.

    They report their own errors through the mailbox. torchrun's account of those, a traceback, goes to `log`.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], mailbox: Mailbox, log: Path) -> None:
        self.is_stopping = False
        self._is_aborted = False
        self._has_failed = False
        self._mailbox = mailbox
        self._log = log
        self._seen: dict[int, psutil.Process | None] = {}  # Each rank that has registered. None was gone by then.

        # The workers are killed at the earlier of the two deadlines.
        self._abort_deadline = math.inf
        self._grace_deadline = math.inf
        self._grace_seconds = math.inf
        self._last_progress: int | None = None  # It is set only while progress renews the grace.

        with log.open("a") as stderr:
            self._process = subprocess.Popen(
                [*argv, str(mailbox.path)],
                env={"PET_LOG_DIR": str(mailbox.path), **env},  # torchrun would leave a folder of its own behind.
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,  # A signal then reaches it once, from here.
                preexec_fn=functools.partial(signals.die_with_parent, signal.SIGTERM),
            )

    @property
    def have_ended(self) -> bool:
        return self._process.returncode is not None

    @property
    def have_succeeded(self) -> bool:
        return self._process.returncode == 0

    @property
    def were_killed(self) -> bool:
        """Whether any has ended without unregistering."""
        return self.have_ended and bool(self._mailbox.registered_workers())

    def stop(self, grace: float, is_renewed: bool = False) -> None:
        """Have them save and end within `grace` seconds. If it `is_renewed`, those count from their last progress."""
        self.is_stopping = True
        self._grace_seconds = grace
        self._grace_deadline = time.monotonic() + grace
        self._last_progress = self._mailbox.last_progress() if is_renewed else None
        self._signal(signal.SIGTERM)

    def abort(self) -> None:
        """Have them end without saving."""
        if not self._is_aborted:
            self._is_aborted = True
            self._set_abort_deadline()
            self._signal(signals.ABORT)

    def poll(self) -> list[Failure]:
        """Return the failures since the last call, and enforce the deadlines. The first failure aborts all workers."""
        failures = self._new_failures()
        if failures:
            self._has_failed = True
            self.abort()
        if self.is_stopping and self._seen and not self._mailbox.registered_workers():
            # torchrun would wait five minutes for a node whose workers have ended in another way.
            self._set_abort_deadline()
        self._renew_grace()
        if time.monotonic() > min(self._abort_deadline, self._grace_deadline):
            self._process.kill()  # Its workers die with it.
        return failures

    def _new_failures(self) -> list[Failure]:
        # The mailbox is read last, so that it has the error of any process that is found to have ended.
        status = self._process.poll()
        dead_ranks = [rank for rank, process in self._registered().items() if not _is_alive(process)]
        failures = self._mailbox.collect()
        if self._is_aborted or self.is_stopping:
            return failures

        for rank in dead_ranks:
            if rank in self._mailbox.registered_workers():  # It may have unregistered just before it ended.
                crash = Crash(f"Rank {rank} was killed, as when the host's memory runs out. See the run's logs/.")
                failures.append(dataclasses.replace(Failure.of(crash), time=time.time() - 1))
        if status and not failures and not self._has_failed:
            crash = Crash(f"The workers ended with status {status}. {self._log} ends: {_last_line(self._log)}")
            failures.append(Failure.of(crash))
        return failures

    def _set_abort_deadline(self) -> None:
        self._abort_deadline = min(self._abort_deadline, time.monotonic() + ABORT_SECONDS)

    def _renew_grace(self) -> None:
        if self._last_progress is None:
            return
        progress = self._mailbox.last_progress()
        if progress != self._last_progress:
            self._last_progress = progress
            self._grace_deadline = time.monotonic() + self._grace_seconds

    def _registered(self) -> dict[int, psutil.Process | None]:
        """Return the processes of the ranks that are registered in the mailbox."""
        pids = self._mailbox.registered_workers()
        for rank in pids.keys() - self._seen.keys():
            try:
                self._seen[rank] = psutil.Process(pids[rank])
            except psutil.NoSuchProcess:
                self._seen[rank] = None
        return {rank: self._seen[rank] for rank in pids}

    def _signal(self, number: int) -> None:
        for process in self._registered().values():
            if process is not None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        if not self._seen:  # No worker has begun.
            self._process.terminate()


def _is_alive(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _last_line(path: Path) -> str:
    if not path.exists():
        return ""
    return path.read_text(errors="replace").strip().rpartition("\n")[2]
