"""The process that runs a user's code, as its rank sees it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

from trainers.config.errors import ConfigError
from trainers.user_code.base import Handler, Traits


class Process:
    """A running `trainers.user_code.server`. It ends with the thread that has started it."""

    def __init__(self) -> None:
        self._connection, child_end = Pipe()
        with child_end:
            command = [sys.executable, "-u", "-m", "trainers.user_code.server", str(child_end.fileno())]
            self._popen = subprocess.Popen(command, pass_fds=[child_end.fileno()], start_new_session=True)
        self._sender = ThreadPoolExecutor(1)

    def set_up(self, key: str, build: Callable[[], Handler], concurrency: int, timeout: float) -> Traits:
        """Have the process import the code that `key` names, and build its handler."""
        try:
            self._connection.send((build, concurrency))
            if not self._connection.poll(timeout):
                raise ConfigError(f"Importing {key} does not finish.")
            answer = self._connection.recv()
            if isinstance(answer, ConfigError):
                raise answer
        except BaseException as error:
            self.kill()
            if isinstance(error, EOFError | ConnectionError):
                advice = "Put its script part under `if __name__ ==`."
                raise ConfigError(f"Importing {key} ends the process. {advice}") from None
            raise
        return answer

    def send(self, message: Any) -> None:
        """Send in the background, since a process that hangs reads nothing."""
        self._sender.submit(self._connection.send, message)

    def receive(self, timeout: float) -> Any:
        """Return the next message, such as a call's id and outcome, or None if none arrives in time."""
        return self._connection.recv() if self._connection.poll(timeout) else None

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def kill(self) -> None:
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)  # Its group holds whatever the user's code started.
            self._popen.wait()
        self._sender.shutdown(wait=False, cancel_futures=True)
