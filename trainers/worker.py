"""What torchrun starts for each device. It keeps the terminal clean, and leaves its error for the launcher."""

import io
import logging
import os
import signal
import sys
import traceback
from pathlib import Path

from trainers.config import handoff
from trainers.config.errors import RunError, brief


def main() -> None:
    handoff.die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    log = handoff.rank_log(folder, rank)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
        if rank > 0:
            os.dup2(file.fileno(), sys.stdout.fileno())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a response that the terminal cannot show must not end the run
    try:
        _work(folder, rank)
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT)
    except (Exception, SystemExit) as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        traceback.print_exc()
        if isinstance(error, RunError):
            message, status = str(error), error.exit_status
        else:
            message, status = f"Rank {rank} failed with {brief(error)}\nIts traceback is in {log}", 1
        handoff.write_error(folder, rank, message, status)
        _exit(status)
    _exit(0)


def _work(folder: Path, rank: int) -> None:
    # These take seconds to import, and a signal or an error in that time must find the handling above.
    from trainers.devices import Device
    from trainers.peers import Peers
    from trainers.reporting.console import Notices
    from trainers.run import train

    logger = logging.getLogger("trainers")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    if rank == 0:
        logger.addHandler(Notices())
    config, variables = handoff.read_job(folder)
    device = Device.open(config.hw.device, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    peers = Peers.join(config.hw)
    train(config, folder, device, peers, variables)
    peers.leave()


def _exit(status: int) -> None:
    """Skip the interpreter's teardown, which can hang on a process group whose other ranks are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
