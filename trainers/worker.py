"""What torchrun starts for each device. It keeps the terminal clean, and leaves its error for the launcher."""

import io
import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from trainers.config import handoff
from trainers.config.errors import RunError, brief
from trainers.config.handoff import Failure, Mailbox


class Worker:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._rank = mailbox, int(os.environ["RANK"])
        self._log: Path | None = None

    def main(self) -> int:
        try:
            self._work()
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except (Exception, SystemExit) as error:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            traceback.print_exc()
            if isinstance(error, RunError):
                failure = Failure.of(error)
            else:
                where = f"\nIts traceback is in {self._log}" if self._log else ""
                failure = Failure(f"Rank {self._rank} failed with {brief(error)}{where}", 1, time.time())
            self._mailbox.post(self._rank, failure)
            return failure.exit_status
        return 0

    def _work(self) -> None:
        # These take seconds to import, and a signal or an error in that time must find the handling above.
        from trainers.devices import Device
        from trainers.peers import Peers

        config, notes = self._mailbox.read_job()
        local = (int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        peers = Peers.connect(config.hw)
        config.output_dir = peers.ask_first(lambda: config.output_dir)  # a platform's workers each thought of one
        folder = Path(str(config.output_dir))
        self._open_log(folder)
        device = Device.open(config.hw.device, *local)
        if config.command == "doctor":
            from trainers.doctor import examine  # it must do without the libraries that it finds missing

            examine(config, device, peers)
        elif config.command == "tokenize":
            from trainers.tokenizing import tokenize

            tokenize(config, device)
        else:
            from trainers.run import prepare, train

            (prepare if config.command == "prepare" else train)(config, folder, device, peers, notes)
        peers.leave()

    def _open_log(self, folder: Path) -> None:
        from trainers.reporting.console import Notices

        handoff.logs_dir(folder).mkdir(parents=True, exist_ok=True)
        self._log = handoff.rank_log(folder, self._rank)
        with self._log.open("a") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
            if self._rank > 0:
                os.dup2(file.fileno(), sys.stdout.fileno())
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A response that the terminal cannot show must not end the run.
            sys.stdout.reconfigure(errors="replace", line_buffering=True)
        logger = logging.getLogger("trainers")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        if self._rank == 0:
            logger.addHandler(Notices())


if __name__ == "__main__":
    handoff.die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = Worker(Mailbox(Path(sys.argv[1]))).main()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # the interpreter's teardown can hang on a process group whose other ranks are gone
