"""reward=python beside an environment: it runs in the process that holds the instances, and so can read them."""

import functools
import time
from collections.abc import Callable

from trainers.config.schema import Config
from trainers.rewards.base import Grade, Pending, RewardInput, Rows
from trainers.rewards.python import PythonReward
from trainers.user_code.base import Order
from trainers.user_code.caller import POLL_SECONDS, retry_pause, wait_for
from trainers.user_code.host import Host


class HostedReward:
    """A `Scorer`, which gets TRL's argument `environments`."""

    uses_device = False
    gives_verdicts = True

    def __init__(self, config: Config, rows: Rows, key: str, host: Host) -> None:
        """This raises ConfigError for any of the rows that could never be scored."""
        self.seconds = 0.0  # For which the rank has waited for it.
        self._config = config.reward
        self._key = key
        self._host = host
        build = functools.partial(PythonReward, config, rows, has_environments=True, key=key)
        self._traits = host.set_up("add_reward", key, build, config.reward.concurrency, config.reward.thread_safe)

    def submit(self, inputs: RewardInput) -> Pending:
        requests = inputs.split(self._traits.takes_one_response)
        timeout_key = f"{self._key}.timeout_seconds"
        orders = [Order("score", (self._key, one), self._config.timeout_seconds, timeout_key) for one in requests]
        futures = [self._host.submit(order) for order in orders]

        def finish(on_wait: Callable[[], None]) -> list[Grade]:
            start = time.monotonic()
            grades: list[Grade] = []
            for request, order, future in zip(requests, orders, futures, strict=True):
                outcome = wait_for(future, on_wait)
                for retry in range(self._config.retries):
                    if outcome.is_transient:
                        _pause(retry_pause(retry, outcome), on_wait)
                        outcome = wait_for(self._host.submit(order), on_wait)
                grades += outcome.value or [Grade(failure=outcome.failure)] * len(request.texts)
            self.seconds += time.monotonic() - start
            return grades

        return finish

    def close(self) -> None:
        """The process is the environment's."""


def _pause(seconds: float, on_wait: Callable[[], None]) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        on_wait()
        time.sleep(POLL_SECONDS)
