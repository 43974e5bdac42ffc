"""The process of a plain reward, as a fork of a server that has imported our side of it.

Starting Python for it would be a third of the cost of a tiny run. The fork has the server's environment and streams, so
only functions that read nothing but their arguments run in one. The tests of rewards start real processes.
"""

import contextlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainers.user_code import caller, process, server

PLAIN = {
    f"{Path(__file__).with_name('rewards.py')}:{name}"
    for name in ("digits", "many_digits", "some_constant", "constant")
}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__, "trainers.rewards.python", "psutil"])


class ForkedProcess(process.Process):
    def __init__(self):
        self._connection, child_end = multiprocessing.Pipe()
        with child_end:
            self._fork = _forks.Process(target=_serve, args=(child_end,), daemon=True)
            self._fork.start()
        self._sender = ThreadPoolExecutor(1)

    def kill(self):
        self._fork.kill()
        self._fork.join()
        self._sender.shutdown(wait=False, cancel_futures=True)


def _serve(rank):
    with contextlib.suppress(EOFError, ConnectionError):
        server.serve(rank)


@contextlib.contextmanager
def where_plain(config):
    """Fork the process of the run's reward, if that is plain and no other user's code needs one."""
    real = caller.Process
    if config.reward.function in PLAIN and not config.rollout.environment:
        caller.Process = ForkedProcess
    try:
        yield
    finally:
        caller.Process = real
