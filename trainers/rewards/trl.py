"""TRL's form of a reward function, which gets a list in each argument, and each column as an argument."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from trainers.config.errors import ConfigError
from trainers.rewards.base import Grade, RewardInput, Rows, grades_of

PARAMETERS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def column_arguments(rows: Rows, answer_key: str) -> dict[str, str]:
    """Return the columns by the arguments in which they arrive."""
    columns = {name: name for _, row in rows for name in row}
    if answer_key in columns:
        columns["answer"] = answer_key  # Its own name may be none that a parameter can have.
    clashes = columns.keys() & PARAMETERS
    if clashes:
        raise ConfigError(f"The column `{clashes.pop()}` would hide an argument of the reward. Rename it.")
    return columns


class Invocation:
    """The arguments of one call, and what it logs through `log_metric` and `log_extra`."""

    def __init__(self, inputs: RewardInput) -> None:
        self._inputs = inputs
        self._count = len(inputs.texts)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def arguments(self, columns: Mapping[str, str]) -> dict[str, Any]:
        """`columns` is what `column_arguments` has returned."""
        inputs = self._inputs
        completions: list[Any] = list(inputs.texts)
        episodes = [conversation.messages for conversation in inputs.conversations]
        if inputs.has_tools:
            completions = episodes
        elif not isinstance(inputs.prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in inputs.texts]
        step, max_steps = inputs.steps
        repeated = {name: [inputs.columns.get(column)] * self._count for name, column in columns.items()}
        further = {"episodes": episodes, "environments": inputs.environments}
        given: dict[str, Any] = {name: value for name, value in further.items() if value}
        given |= repeated  # A column of such a name comes first.
        return given | {
            "prompts": inputs.prompts,
            "completions": completions,
            "completion_ids": inputs.ids,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=max_steps),
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }

    def grades(self, returned: Any) -> list[Grade]:
        """Read what the call has returned, and add what it has logged."""
        grades = grades_of(returned, self._count)
        for column, values in self._extras.items():
            if len(values) != self._count:
                raise ValueError(f"log_extra got {len(values)} values of `{column}` for {self._count} completions")
            for grade, value in zip(grades, values, strict=True):
                grade.extras[column] = value
        means = {name: fmean(values) for name, values in self._metrics.items()}
        for grade in grades:
            if not grade.failure:
                grade.parts.update(means)
        return grades

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        # They become plain JSON, since the rank cannot unpickle the user's own classes.
        self._extras[str(column)] += json.loads(json.dumps(list(values), default=_as_json))


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
