"""What torchrun starts for each device. It keeps the terminal clean, and leaves its error for the launcher."""

import contextlib
import errno
import faulthandler
import gc
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from trainers.config import handoff
from trainers.config.errors import Crash, RunError, brief
from trainers.config.handoff import Failure, Mailbox

_BROKEN_LINK = re.compile(r"gloo|NCCL|HCCL|by peer|Broken pipe|^Dist\w*Error", re.IGNORECASE)


class Aborted(BaseException):
    """Another rank has failed."""


class Worker:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._rank = mailbox, int(os.environ["RANK"])
        self._log: Path | None = None

    def main(self) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # until there is something to save
        signal.signal(handoff.ABORT, _abort)
        self._mailbox.sign_in(self._rank)
        try:
            self._work()
        except (KeyboardInterrupt, Aborted):
            self._end(128 + signal.SIGINT)
        except (Exception, SystemExit) as error:
            for number in (signal.SIGTERM, handoff.ABORT):
                signal.signal(number, signal.SIG_IGN)
            with contextlib.suppress(OSError):
                traceback.print_exc()
            self._fail(self._failure(error))
        self._end(0)

    def _work(self) -> None:
        # These take seconds to import, and a signal or an error in that time must find the handling above.
        gc.disable()  # they make a million objects, and collecting among those again and again takes 15% of it
        from trainers.devices import Device
        from trainers.peers import Peers
        from trainers.watchdog import watch

        config, notes = self._mailbox.read_job()
        local = (int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        peers = Peers.connect(config.hw)
        config.output_dir = peers.ask_first(lambda: config.output_dir)  # a platform's workers each thought of one
        folder = Path(str(config.output_dir))
        self._open_log(folder)
        device = Device.open(config.hw.device, *local)
        if config.command == "doctor":
            from trainers.doctor import examine  # it must do without the libraries that it finds missing

            gc.enable()
            examine(config, device, peers)
        elif config.command == "tokenize":
            from trainers.tokenizing import tokenize

            gc.enable()
            tokenize(config, device)
        else:
            from trainers.evaluating import evaluate, preview
            from trainers.run import prepare, train

            gc.freeze()
            gc.enable()
            watch(peers, self._fail)
            commands: dict[str, Callable[..., None]] = {
                one.__name__: one for one in (train, prepare, preview, evaluate)
            }
            commands[config.command](config, folder, device, peers, notes)
        peers.leave()

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, RunError):
            return Failure.of(error)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return Failure.of(RunError(f"The disk is full ({brief(error)}). Make room, and run the command again."))
        where = f"\nIts traceback is in {self._log}" if self._log else ""
        return Failure.of(
            Crash(f"Rank {self._rank} failed with {brief(error)}{where}"), bool(_BROKEN_LINK.search(brief(error)))
        )

    def _fail(self, failure: Failure) -> NoReturn:
        try:
            self._mailbox.post(self._rank, failure)
        finally:
            self._end(failure.exit_status)

    def _end(self, status: int) -> NoReturn:
        try:
            self._mailbox.sign_out(self._rank)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)  # the interpreter's teardown can hang on a process group whose other ranks are gone

    def _open_log(self, folder: Path) -> None:
        from trainers.reporting.console import Notices

        handoff.logs_dir(folder).mkdir(parents=True, exist_ok=True)
        self._log = handoff.rank_log(folder, self._rank)
        with self._log.open("a") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
            if self._rank > 0:
                os.dup2(file.fileno(), sys.stdout.fileno())
        faulthandler.enable()
        faulthandler.register(handoff.ABORT, chain=True)  # shows where it was, even if Python never runs again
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
    handoff.die_with_parent()
    Worker(Mailbox(Path(sys.argv[1]))).main()
