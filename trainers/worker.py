"""What torchrun starts for each device. It keeps the terminal clean, and leaves its error for the launcher."""

import contextlib
import faulthandler
import gc
import importlib
import io
import logging
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn, TextIO, cast

from trainers.config.errors import Crash, RunError, brief
from trainers.config.secrets import scrubbing
from trainers.run import run_files, signals
from trainers.run.disk import write_failure
from trainers.run.handoff import Failure, Mailbox

_UNWATCHED = ("doctor", "export", "tokenize")  # These commands show no progress as they go.
_BROKEN_LINK = re.compile(r"gloo|NCCL|HCCL|by peer|Broken pipe|^Dist\w*Error|^PeerFailed", re.IGNORECASE)


class Aborted(BaseException):
    """Another rank has failed."""


class Worker:
    """One rank's process, from its start to its exit status."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._rank = int(os.environ["RANK"])
        self._log: Path | None = None

    def main(self) -> NoReturn:
        sys.stderr = cast(TextIO, scrubbing.ScrubbedStream(sys.stderr))  # It goes to logs/, and tracebacks quote URLs.
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # There is nothing to save yet.
        signal.signal(signals.ABORT, _abort)
        self._mailbox.register_worker(self._rank)
        try:
            self._work()
        except (KeyboardInterrupt, Aborted):
            self._end(128 + signal.SIGINT)
        except (Exception, SystemExit) as error:
            for number in (signal.SIGTERM, signals.ABORT):
                signal.signal(number, signal.SIG_IGN)
            with contextlib.suppress(OSError):
                traceback.print_exc()
            self._fail(self._failure(error))
        self._end(0)

    def _work(self) -> None:
        # These take seconds to import, and a signal or an error in that time must find the handling above.
        gc.disable()  # They make a million objects, and collecting among those again and again takes 15% of the time.
        from trainers.devices import init_device
        from trainers.distributed.consistency import check_consistency
        from trainers.distributed.coordinator import StoreCoordinator
        from trainers.distributed.peers import Peers
        from trainers.distributed.watchdog import start_progress_relay, start_watchdog

        config, notes = self._mailbox.read_job()
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        peers = Peers(StoreCoordinator.connect(config.hw.timeout_minutes * 60))
        is_external = config.launcher.name == "external"
        if is_external:  # A platform's workers have each thought of a folder.
            config.output_dir = peers.run_on_main_process(lambda: config.output_dir)
        self._open_log(config.folder)
        # Each has read its own command line and files. `doctor` is there to show how the nodes differ.
        if is_external and config.command != "doctor":
            check_consistency(config, peers.coordinator, speaks_for_node=local_rank == 0)
        device = init_device(config.hw.device, local_rank, local_world_size)
        # It imports no other command, since `doctor` must do without the libraries that it finds missing.
        command = importlib.import_module(f"trainers.commands.{config.command}")
        gc.freeze()
        gc.enable()
        if config.command not in _UNWATCHED:
            start_watchdog(peers.coordinator, self._fail)
            start_progress_relay(peers.coordinator, self._mailbox)
        command.run(config, device, peers, notes)
        peers.destroy_process_group()

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, RunError):
            return Failure.of(error)
        disk_error = write_failure(error)
        if disk_error:
            return Failure.of(disk_error)
        where = f"\nIts traceback is in {self._log}" if self._log else ""
        is_secondary = bool(_BROKEN_LINK.search(brief(error)))
        return Failure.of(Crash(f"Rank {self._rank} failed with {brief(error)}{where}"), is_secondary)

    def _fail(self, failure: Failure) -> NoReturn:
        try:
            self._mailbox.post(self._rank, failure)
        finally:
            self._end(failure.exit_status)

    def _end(self, status: int) -> NoReturn:
        try:
            self._mailbox.unregister_worker(self._rank)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)  # The interpreter's teardown can hang on a process group whose other ranks are gone.

    def _open_log(self, folder: Path) -> None:
        """Send this rank's output to its log. Only the first rank keeps the terminal."""
        from trainers.reporting.console import Notices

        run_files.logs_dir(folder).mkdir(parents=True, exist_ok=True)
        self._log = run_files.rank_log(folder, self._rank)
        with self._log.open("a") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
            if self._rank > 0:
                os.dup2(file.fileno(), sys.stdout.fileno())
        faulthandler.enable()
        faulthandler.register(signals.ABORT, chain=True)  # It shows the stack, even if Python never runs again.
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A response that the terminal cannot show must not end the run.
            sys.stdout.reconfigure(errors="replace", line_buffering=True)
        logger = logging.getLogger("trainers")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        if self._rank == 0:
            logger.addHandler(Notices())


def _abort(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Aborted


if __name__ == "__main__":
    signals.die_with_parent()
    Worker(Mailbox(Path(sys.argv[1]))).main()
