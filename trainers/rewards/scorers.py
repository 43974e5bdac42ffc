"""The configured reward, built from its parts."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

from trainers.config.reward_mix import parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.data.tokenized.prompts import Prompt
from trainers.devices import Device
from trainers.models.hf.files import ModelFiles
from trainers.rewards.base import Grade, Pending, RewardInput, Scorer
from trainers.rewards.model import RewardModel
from trainers.rewards.process import RewardProcess


def open_scorer(
    config: Config,
    prompts: Sequence[Prompt],
    device: Device,
    open_files: Callable[[str, str], ModelFiles],
    day: date | None = None,
) -> Scorer:
    """It raises ConfigError for any of the prompts whose responses could not be scored.

    `day` is the date that a reward model's chat template writes, so that a resume gives the same scores.
    """

    def open_one(key: str, one: Config) -> RewardModel | RewardProcess:
        if one.reward.name == "model":
            return RewardModel(one, key, prompts, device, open_files, day)
        return RewardProcess(one, [(prompt.row.origin, prompt.row.columns) for prompt in prompts], key)

    if config.reward.name != "mix":
        return open_one("reward", config)
    parts = {}
    with contextlib.ExitStack() as opened:
        for name, part in parts_of(config.reward).items():
            parts[name] = part.weight, open_one(f"reward.parts.{name}", dataclasses.replace(config, reward=part))
            opened.callback(parts[name][1].close)
        opened.pop_all()
    return Mix(parts)


def describe(reward: RewardConfig) -> str:
    mix = " + ".join(f"{part.weight:g} x {name}" for name, part in parts_of(reward).items())
    return mix or reward.function or reward.path or reward.name


class Mix:
    """A weighted sum of the parts that apply. A response that any part fails on has no score."""

    gives_verdicts = False

    def __init__(self, parts: dict[str, tuple[float, RewardModel | RewardProcess]]) -> None:
        self.scorers = {name: scorer for name, (_, scorer) in parts.items()}
        self._weights = {name: weight for name, (weight, _) in parts.items()}
        self.uses_device = any(scorer.uses_device for scorer in self.scorers.values())

    def submit(self, inputs: RewardInput) -> Pending:
        pending = [scorer.submit(inputs) for scorer in self.scorers.values()]

        def finish(on_wait: Callable[[], None]) -> list[Grade]:
            columns = [part(on_wait) for part in pending]
            return [self._total(dict(zip(self.scorers, row, strict=True))) for row in zip(*columns, strict=True)]

        return finish

    def _total(self, grades: dict[str, Grade]) -> Grade:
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
            return Grade(math.nan, f"{grades[failed[0]].failure} (in part {failed[0]})", parts, extras, failed)
        return Grade(sum(terms) if terms else math.nan, None, parts, extras)

    def close(self) -> None:
        for scorer in self.scorers.values():
            scorer.close()
