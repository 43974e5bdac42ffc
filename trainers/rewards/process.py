"""A reward that runs in a process of its own, beside the sampler."""

import functools
import itertools
from collections.abc import Callable

from trainers.config.schema import Config
from trainers.rewards.base import Grade, Pending, RewardInput, Rows
from trainers.rewards.http import HttpReward
from trainers.rewards.math import MathReward
from trainers.rewards.python import PythonReward
from trainers.user_code.base import Handler
from trainers.user_code.caller import Caller, Limits, wait_for

HANDLERS: dict[str, Callable[..., Handler]] = {
    "math": MathReward,
    "python": PythonReward,
    "http": HttpReward,
}


class RewardProcess:
    """The `Scorer` of reward=math, python and http."""

    uses_device = False
    gives_verdicts = True

    def __init__(self, config: Config, rows: Rows, key: str = "reward") -> None:
        """Start the process. This raises ConfigError for any of the rows that could never be scored."""
        reward = config.reward
        limits = Limits(
            timeout=reward.timeout_seconds,
            timeout_key=f"{key}.timeout_seconds",
            start_timeout=config.hw.timeout_minutes * 60,
            concurrency=reward.concurrency,
            retries=reward.retries,
            retries_timeouts=reward.name == "http",
        )
        options = {"key": key} if reward.name == "python" else {}
        build = functools.partial(HANDLERS[reward.name], config, rows, **options)
        self._caller = Caller(f"{key}.function", build, limits)
        self._subjects = itertools.count()

    @property
    def seconds(self) -> float:
        """The time for which it has been at work."""
        return self._caller.seconds

    def submit(self, inputs: RewardInput) -> Pending:
        requests = inputs.split(self._caller.traits.takes_one_response)
        subject = next(self._subjects)
        futures = [self._caller.submit(request, subject) for request in requests]

        def finish(on_wait: Callable[[], None]) -> list[Grade]:
            grades: list[Grade] = []
            for request, future in zip(requests, futures, strict=True):
                outcome = wait_for(future, on_wait)
                if outcome.failure:
                    grades += [Grade(failure=outcome.failure)] * len(request.texts)
                else:
                    grades += outcome.value
            return grades

        return finish

    def close(self) -> None:
        self._caller.close()
