"""reward=python: the user's function, called as TRL, verl or OpenRLHF would call it. Its signature tells which."""

import inspect
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from numbers import Real
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.rewards import openrlhf
from trainers.rewards.base import Grade, RewardInput, Rows, grades_of
from trainers.rewards.overlap import Survey
from trainers.user_code.base import Handler, Overlap, Traits

TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
OPENRLHF = ("queries", "prompts", "labels")

Reader = Callable[[Any], list[Grade]]  # From what the function returns.


class PythonReward(Handler):
    def __init__(self, config: Config, rows: Rows) -> None:
        self._name, self._answer_key = str(config.reward.function), config.data.answer_key
        self._function = load_target("reward.function", self._name)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._given = VERL if "solution_str" in self._named else OPENRLHF if "queries" in self._named else TRL
        self._columns: dict[str, str] = {}  # by the arguments that they arrive in
        self.traits = Traits(*_overlap(self._function), takes_one_response=self._given is VERL)
        self._check(rows)

    def __call__(self, inputs: RewardInput) -> list[Grade] | Awaitable[list[Grade]]:
        arguments, read = self._prepare(inputs)
        if not self._takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._named}
        returned = self._function(**arguments)
        return _read_later(returned, read) if inspect.isawaitable(returned) else read(returned)

    def _check(self, rows: Rows) -> None:
        if self._given is TRL:
            self._columns = {name: name for _, columns in rows for name in columns}
            self._refuse_two_answers()
            if self._answer_key in self._columns:  # its own name may be none that a parameter can have
                self._columns["answer"] = self._answer_key
        clash = self._columns.keys() & TRL
        if clash:
            raise ConfigError(f"The column `{clash.pop()}` would hide an argument of the reward. Rename it.")
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in {*self._columns, *self._given}:
                raise ConfigError(
                    f"reward.function={self._name} needs `{name}`, which is none of the data's columns "
                    f"{sorted(rows[0][1])}. Write it as f(prompts, completions, completion_ids, **columns), "
                    f"f({', '.join(VERL)}) or f({', '.join(OPENRLHF)})."
                )
        if self._given is OPENRLHF and "labels" in self._named:
            openrlhf.check_labels(rows, self._answer_key)
        if self._given is VERL and "ground_truth" in self._named:
            self._check_ground_truth(rows)

    def _check_ground_truth(self, rows: Rows) -> None:
        for origin, columns in rows:
            if columns.get(self._answer_key) is None:
                raise ConfigError(
                    f"{origin} has no ground truth in `{self._answer_key}` or `reward_model.ground_truth`. "
                    "Name its column with data.answer_key."
                )

    def _refuse_two_answers(self) -> None:
        """The column of data.answer_key arrives as `answer` too, so a function cannot read another of that name."""
        both = {"answer", self._answer_key}
        # The keys that it looks up in its `**columns` are among its constants.
        constants = getattr(getattr(self._function, "__code__", None), "co_consts", ())
        if len(both) == 2 and both <= self._columns.keys() and both <= {*self._named, *constants}:
            raise ConfigError(
                f"data.answer_key={self._answer_key} reaches reward.function={self._name} as `answer`, and the rows "
                "have a column `answer` too. Rename that column, or name just one of the two in the function."
            )

    def _prepare(self, inputs: RewardInput) -> tuple[dict[str, Any], Reader]:
        """Return all the arguments of the function's form, and what reads its result."""
        columns, count = inputs.columns, len(inputs.texts)
        if self._given is VERL:
            (text,) = inputs.texts
            values = columns.get("data_source"), text, columns.get(self._answer_key), columns.get("extra_info") or {}
            return dict(zip(VERL, values, strict=True)), _verl_grades
        if self._given is OPENRLHF:
            lists = openrlhf.request(inputs, self._answer_key).values()
            return dict(zip(OPENRLHF, lists, strict=True)), lambda returned: openrlhf.grades(returned, count)
        is_chat, logs = not isinstance(inputs.prompt, str), _TrlLogs(count)
        arguments = {name: [columns.get(key)] * count for name, key in self._columns.items()} | {
            "prompts": [inputs.prompt] * count,
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in inputs.texts],
            "completion_ids": inputs.ids,
            "trainer_state": SimpleNamespace(global_step=inputs.steps[0], max_steps=inputs.steps[1]),
            "log_metric": logs.log_metric,
            "log_extra": logs.log_extra,
        }
        return arguments, logs.grades


class _TrlLogs:
    """What one call logs through TRL's `log_metric` and `log_extra`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        # As plain JSON, since the rank cannot unpickle the user's own classes.
        self._extras[str(column)] += json.loads(json.dumps(list(values), default=_plain))

    def grades(self, returned: Any) -> list[Grade]:
        grades = grades_of(returned, self._count)
        for column, values in self._extras.items():
            if len(values) != self._count:
                raise ValueError(f"log_extra got {len(values)} values of `{column}` for {self._count} completions")
            for grade, value in zip(grades, values, strict=True):
                grade.extras[column] = value
        for grade in grades:
            if not grade.failure:
                grade.parts.update({name: fmean(values) for name, values in self._metrics.items()})
        return grades


def _overlap(function: Callable[..., Any]) -> tuple[Overlap, str | None]:
    """Return how its calls overlap, and if it waits and they cannot, why not."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return Overlap.TASKS, None
    survey = Survey(function)
    if not survey.waits:
        return Overlap.NEVER, None
    return (Overlap.NEVER if survey.obstacle else Overlap.THREADS), survey.obstacle


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


async def _read_later(returned: Awaitable[Any], read: Reader) -> list[Grade]:
    return read(await returned)


def _verl_grades(returned: Any) -> list[Grade]:
    if not (isinstance(returned, Mapping) and "score" in returned):
        return [Grade.of(returned)]
    others = {name: _plain(value) if hasattr(value, "tolist") else value for name, value in returned.items()}
    parts = {name: float(value) for name, value in others.items() if name != "score" and isinstance(value, Real)}
    return [Grade.of(returned["score"], parts)]
