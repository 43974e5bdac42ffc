"""A node's workers: started, watched and stopped."""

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

ABORT_SECONDS = 5  # for workers to close their logs in, once one has failed
WORKER = ("-m", "trainers.worker")


def command(python: str, nodes: int, index: object, devices: object, address: str, port: object) -> list[str]:
    """A static rendezvous: the first node has rank 0, and no hostname is looked up."""
    return [
        *(python, "-m", "trainers.distributed.torchrun"),
        *(f"--nnodes={nodes}", f"--node-rank={index}", f"--nproc-per-node={devices}"),
        *(f"--master-addr={address}", f"--master-port={port}"),
        *WORKER,
    ]


class Workers:
    """Under torchrun, or one alone. They are signalled directly, and killed if they do not end in time."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], mailbox: Mailbox, log: Path) -> None:
        """Workers report their own errors. torchrun's account of them, a traceback, goes to `log`."""
        self._mailbox, self._log = mailbox, log
        self._deadline = self._grace = self._grace_ends = math.inf
        self._progress: int | None = None  # the last that was seen, if progress renews the grace
        self._known: dict[int, psutil.Process | None] = {}
        self.is_stopping = self._is_aborted = self._has_failed = False
        with log.open("a") as stderr:
            self._process = subprocess.Popen(
                [*argv, str(mailbox.path)],
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,  # so that a signal reaches it once, from here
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
        return self.have_ended and bool(self._mailbox.signed_in())

    def stop(self, grace: float, is_renewed: bool = False) -> None:
        """Have them save and end within `grace` seconds. If it `is_renewed`, those count from their last progress."""
        self.is_stopping = True
        self._grace, self._grace_ends = grace, time.monotonic() + grace
        self._progress = self._mailbox.last_progress() if is_renewed else None
        self._signal(signal.SIGTERM)

    def abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self._deadline = min(self._deadline, time.monotonic() + ABORT_SECONDS)
            self._signal(signals.ABORT)

    def poll(self) -> list[Failure]:
        """The failures since the last call. The first aborts the other workers."""
        status = self._process.poll()
        is_unasked = not (self._is_aborted or self.is_stopping)
        dead = [rank for rank, process in self._workers().items() if not _is_alive(process)]
        failures = self._mailbox.collect()
        if is_unasked:
            for rank in dead:
                if rank in self._mailbox.signed_in():  # asked again, since it may have left just now
                    crash = Crash(f"Rank {rank} was killed, as when the host's memory runs out. See the run's logs/.")
                    failures.append(dataclasses.replace(Failure.of(crash), time=time.time() - 1))
        if status and is_unasked and not (failures or self._has_failed):
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2] if self._log.exists() else ""
            failures.append(Failure.of(Crash(f"The workers ended with status {status}. {self._log} ends: {last}")))
        if failures:
            self._has_failed = True
            self.abort()
        if self.is_stopping and self._known and not self._mailbox.signed_in():
            # torchrun would wait five minutes for a node whose workers have ended in another way.
            self._deadline = min(self._deadline, time.monotonic() + ABORT_SECONDS)
        if self._progress not in (None, self._mailbox.last_progress()):
            self._progress, self._grace_ends = self._mailbox.last_progress(), time.monotonic() + self._grace
        if time.monotonic() > min(self._deadline, self._grace_ends):
            self._process.kill()  # its workers die with it
        return failures

    def _workers(self) -> dict[int, psutil.Process | None]:
        present = self._mailbox.signed_in()
        for rank in present.keys() - self._known.keys():
            self._known[rank] = None
            with contextlib.suppress(psutil.NoSuchProcess):
                self._known[rank] = psutil.Process(present[rank])
        return {rank: self._known[rank] for rank in present}

    def _signal(self, number: int) -> None:
        for process in filter(None, self._workers().values()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if not self._known:  # none has begun
            self._process.terminate()


def _is_alive(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
