"""A reward that runs in a process of its own, beside the sampler."""

import functools
import itertools
import logging
from collections.abc import Callable

from trainers.config.schema import Config
from trainers.rewards.base import Grade, Pending, RewardInput, Rows
from trainers.rewards.math import MathReward
from trainers.rewards.openrlhf import HttpReward
from trainers.rewards.python import PythonReward
from trainers.user_code.base import Handler
from trainers.user_code.caller import Caller, Limits, result

log = logging.getLogger(__name__)

REWARDS: dict[str, Callable[[Config, Rows], Handler]] = {"math": MathReward, "python": PythonReward, "http": HttpReward}


class RewardProcess:
    uses_device, gives_verdicts = False, True

    def __init__(self, config: Config, rows: Rows, key: str = "reward") -> None:
        """It raises ConfigError for any of the rows that could never be scored."""
        reward = config.reward
        limits = Limits(
            timeout=reward.timeout_seconds,
            timeout_key=f"{key}.timeout_seconds",
            start_timeout=config.hw.timeout_minutes * 60,
            concurrency=reward.concurrency,
            retries=reward.retries,
            retries_timeouts=reward.name == "http",
        )
        self._caller = Caller(f"{key}.function", functools.partial(REWARDS[reward.name], config, rows), limits)
        self._prompts = itertools.count()
        reason = self._caller.traits.why_in_turn
        if reason and reward.concurrency > 1:
            log.info(
                f"The calls of {key}.function take turns, since it {reason}. If they can safely overlap, "
                "make it async: see docs/rewards.md."
            )

    @property
    def seconds(self) -> float:
        return self._caller.seconds

    def submit(self, inputs: RewardInput) -> Pending:
        requests = [inputs]
        if self._caller.traits.takes_one_response:
            requests = [inputs.only(index) for index in range(len(inputs.texts))]
        prompt = next(self._prompts)
        futures = [self._caller.submit(request, prompt) for request in requests]

        def finish(on_wait: Callable[[], None]) -> list[Grade]:
            grades: list[Grade] = []
            for request, future in zip(requests, futures, strict=True):
                outcome = result(future, on_wait)
                grades += outcome.value or [Grade(failure=outcome.failure)] * len(request.texts)
            return grades

        return finish

    def close(self) -> None:
        self._caller.close()
