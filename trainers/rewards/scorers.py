"""The configured reward, built from its parts."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

from trainers.config import python_objects
from trainers.config.reward_mix import parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.data.tokenized.prompts import Prompt
from trainers.devices import Device
from trainers.models.hf.files import ModelFiles
from trainers.rewards.base import Grade, Pending, RewardInput, Scorer
from trainers.rewards.hosted import HostedReward
from trainers.rewards.model import RewardModel
from trainers.rewards.process import RewardProcess
from trainers.user_code.host import Host

Part = HostedReward | RewardModel | RewardProcess


def open_scorer(
    config: Config,
    prompts: Sequence[Prompt],
    device: Device,
    open_files: Callable[[str, str], ModelFiles],
    day: date | None = None,
    host: Host | None = None,
    key: str = "reward",
) -> Scorer:
    """Start the configured reward. This raises ConfigError for any prompt whose responses could not be scored.

    `day` is the date that a reward model's chat template writes, so that a resume gives the same scores.
    `host` is the process that holds the instances of an environment, if there are any. `key` is where the user
    has set the reward.
    """

    def open_one(key: str, reward: RewardConfig) -> Part:
        own_config = dataclasses.replace(config, reward=reward)
        if reward.name == "model":
            return RewardModel(own_config, key, prompts, device, open_files, day)
        rows = [(prompt.row.origin, prompt.row.columns) for prompt in prompts]
        if host and reward.name == "python":
            return HostedReward(own_config, rows, key, host)
        return RewardProcess(own_config, rows, key)

    if config.reward.name != "mix":
        return open_one(key, config.reward)
    parts = {}
    with contextlib.ExitStack() as on_error:
        for name, part in parts_of(config.reward).items():
            scorer = open_one(f"{key}.parts.{name}", part)
            on_error.callback(scorer.close)
            parts[name] = (part.weight, scorer)
        on_error.pop_all()
    return Mix(parts)


def describe(reward: RewardConfig) -> str:
    """Return what the plan calls the reward."""
    parts = parts_of(reward)
    if parts:
        return " + ".join(f"{part.weight:g} x {name}" for name, part in parts.items())
    if reward.function and python_objects.is_target(reward.function):
        return reward.function.partition(":")[2]
    return reward.function or reward.path or reward.name


class Mix:
    """A weighted sum of the parts that apply. A response that any part fails on has no score."""

    gives_verdicts = False

    def __init__(self, parts: dict[str, tuple[float, Part]]) -> None:
        """`parts` has each part's weight and scorer, by its name."""
        self.scorers = {name: scorer for name, (_, scorer) in parts.items()}
        self._weights = {name: weight for name, (weight, _) in parts.items()}
        self.uses_device = any(scorer.uses_device for scorer in self.scorers.values())

    def submit(self, inputs: RewardInput) -> Pending:
        pending = {name: scorer.submit(inputs) for name, scorer in self.scorers.items()}

        def finish(on_wait: Callable[[], None]) -> list[Grade]:
            grades_by_part = {name: wait(on_wait) for name, wait in pending.items()}
            totals = []
            for index in range(len(inputs.texts)):
                totals.append(self._total({name: grades[index] for name, grades in grades_by_part.items()}))
            return totals

        return finish

    def _total(self, grades: dict[str, Grade]) -> Grade:
        """Combine what the parts have made of one response."""
        terms: list[float] = []
        parts: dict[str, float] = {}
        extras: dict[str, Any] = {}
        for name, grade in grades.items():
            if grade.has_score:
                terms.append(self._weights[name] * grade.score)
                parts[name] = grade.score
            parts |= {f"{name}/{key}": value for key, value in grade.parts.items()}
            extras |= {f"{name}/{key}": value for key, value in grade.extras.items()}

        failed = tuple(name for name, grade in grades.items() if grade.failure)
        if failed:
            failure = f"{grades[failed[0]].failure} (in part {failed[0]})"
            return Grade(failure=failure, parts=parts, extras=extras, failed_parts=failed)
        score = sum(terms) if terms else math.nan
        return Grade(score, parts=parts, extras=extras)

    def close(self) -> None:
        for scorer in self.scorers.values():
            scorer.close()
