"""The configured reward, built from its parts."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from trainers.config.compose import parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.data.sources import Row
from trainers.devices import Device
from trainers.models.files import ModelFiles
from trainers.rewards.base import NOT_APPLICABLE, Attempts, Score, Scorer
from trainers.rewards.math import warn_of_words
from trainers.rewards.model import RewardModel
from trainers.rewards.process import RewardProcess


def open_scorer(
    config: Config, rows: Sequence[Row], device: Device, open_files: Callable[[str, str], ModelFiles]
) -> Scorer:
    def open_one(key: str, one: Config) -> Scorer:
        if one.reward.name == "math":
            warn_of_words([row.columns.get(config.data.answer_key) for row in rows])
        return RewardModel(one, key, device, open_files) if one.reward.name == "model" else RewardProcess(one, rows)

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

    def __init__(self, parts: dict[str, tuple[float, Scorer]]) -> None:
        self._parts = parts
        self.uses_device = any(scorer.uses_device for _, scorer in parts.values())

    def score(self, attempts: Attempts) -> list[float | str]:
        columns = [scorer.score(attempts) for _, scorer in self._parts.values()]
        return [self._total(results) for results in zip(*columns, strict=True)]

    def _total(self, results: Sequence[float | str]) -> float | str:
        terms: list[float] = []
        parts: dict[str, float] = {}
        for (name, (weight, _)), result in zip(self._parts.items(), results, strict=True):
            if not isinstance(result, str):
                terms.append(weight * result)
                parts |= {name: float(result)} | {f"{name}/{k}": v for k, v in getattr(result, "parts", {}).items()}
            elif result != NOT_APPLICABLE:
                return f"{result} (in part {name})"
        return Score.of(sum(terms), parts) if terms else NOT_APPLICABLE

    def close(self) -> None:
        for _, scorer in self._parts.values():
            scorer.close()
