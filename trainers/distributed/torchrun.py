"""Runs torchrun with its store on one address, and with no time limit of its own after a signal."""

import contextlib
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
from torch.distributed import run

from trainers.distributed import store


def main() -> None:
    # These variables could choose a dynamic rendezvous, which unpickles what it reads from the store.
    for name in list(os.environ):
        if name.startswith(("PET_RDZV_", "PET_STANDALONE")):
            del os.environ[name]
    flags = run.parse_args(None)
    # The server must live for as long as torchrun runs.
    _server = store.serve(flags.master_addr, flags.master_port) if flags.node_rank == 0 else None

    # On the main thread, torchrun would take the signals, and kill workers that are still saving 30 s later.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _forward_signal)
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    logger.addFilter(lambda record: "running on a child thread" not in record.getMessage())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run.run, flags).result()


def _forward_signal(number: int, _: object) -> None:
    workers = psutil.Process().children()
    if not workers:
        os._exit(128 + number)
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.send_signal(number)


if __name__ == "__main__":
    main()
