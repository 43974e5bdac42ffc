"""One start of the process that runs a user's code, as its rank sees it."""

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
    """It ends with the thread that has started it."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-u", "-m", "trainers.user_code.server", str(theirs.fileno())]
            self._popen = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self._sender = ThreadPoolExecutor(1)

    def set_up(self, key: str, build: Callable[[], Handler], concurrency: int, timeout: float) -> Traits:
        """Have it import the code that `key` names."""
        try:
            self.connection.send((build, concurrency))
            if not self.connection.poll(timeout):
                raise ConfigError(f"Importing {key} does not finish.")
            answer = self.connection.recv()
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
        """It does not wait, since a process that hangs reads nothing."""
        self._sender.submit(self.connection.send, message)

    def kill(self) -> None:
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)  # Its group holds whatever the user's code started.
            self._popen.wait()
        self._sender.shutdown(wait=False, cancel_futures=True)
