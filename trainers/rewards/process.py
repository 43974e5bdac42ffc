"""A rank's handle on its reward process, which is killed and started again when it hangs or dies."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe

from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config
from trainers.data.sources import Row
from trainers.rewards.base import Attempts
from trainers.rewards.openrlhf import FIRST_PAUSE, TRIES, UNREACHABLE

# In a row, after which the run stops, since waiting out a whole batch could take days. Fewer if none has answered.
HOPELESS_TIMEOUTS, HOPELESS_AT_FIRST = 10, 3


class RewardProcess:
    uses_device, gives_verdicts = False, True

    def __init__(self, config: Config, rows: Sequence[Row]) -> None:
        self._setup = config, [(row.origin, row.columns) for row in rows]
        self._timeout = config.reward.timeout_seconds
        if config.reward.name == "http":  # there it is the time of each try
            self._timeout = TRIES * self._timeout + FIRST_PAUSE * 2**TRIES
        self._start_timeout = config.hw.timeout_minutes * 60  # importing may load a model
        self._has_answered, self._is_closed, self._timeouts = False, False, 0
        self._start()

    def score(self, attempts: Attempts) -> list[float | str]:
        connection = self._connection
        try:
            connection.send(attempts)
            if connection.poll(self._timeout):
                scores = connection.recv()
                if UNREACHABLE not in str(scores[0]):
                    self._has_answered, self._timeouts = True, 0
                    return scores
                self._timeouts += 1
                self._stop_if_hopeless(str(scores[0]))
                return scores
            self._timeouts += 1
            failure = f"did not return within reward.timeout_seconds={self._setup[0].reward.timeout_seconds:g}"
        except (EOFError, ConnectionError):
            failure = "ended its process"
        self._end()
        if self._is_closed:  # by another thread, as the run ends
            return []
        self._stop_if_hopeless(failure)
        self._start()
        return [failure] * len(attempts.texts)

    def _stop_if_hopeless(self, failure: str) -> None:
        if self._timeouts >= (HOPELESS_TIMEOUTS if self._has_answered else HOPELESS_AT_FIRST):
            calls = f"its last {self._timeouts} calls" if self._has_answered else "any of its first calls"
            raise RunError(f"The reward {failure} on {calls}. Mend it, or allow it more time.")

    def close(self) -> None:
        self._is_closed = True
        self._end()

    def _end(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # its group holds whatever the reward started
            self._process.wait()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-u", "-m", "trainers.rewards.server", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        try:
            self._connection.send(self._setup)
            is_up = self._connection.poll(max(self._start_timeout, 60))
            problem = self._connection.recv() if is_up else "Importing reward.function does not finish."
        except (EOFError, ConnectionError):
            problem = "Importing reward.function ends the process. Put its script part under `if __name__ ==`."
        except BaseException:
            self.close()
            raise
        if problem:
            self.close()
            raise ConfigError(problem)
