"""reward=python: the user's function, called as TRL, verl or OpenRLHF would call it. Its signature tells which."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.rewards import openrlhf
from trainers.rewards.base import Attempts, Score

TRL = ("prompts", "completions", "completion_ids", "trainer_state")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
OPENRLHF = ("queries", "prompts", "labels")


class PythonReward:
    def __init__(self, config: Config) -> None:
        self._name, self._answer_key = str(config.reward.function), config.data.answer_key
        self._function = load_target("reward.function", self._name)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._given = VERL if "solution_str" in self._named else OPENRLHF if "queries" in self._named else TRL
        self._columns: dict[str, str] = {}  # by the arguments that they arrive in
        self._loop = asyncio.new_event_loop()  # one for the run, since a user's client may be bound to it

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        if self._given is TRL:
            self._columns = {name: name for _, columns in rows for name in columns}
            if self._answer_key in self._columns:  # its own name may be none that a parameter can have
                self._columns["answer"] = self._answer_key
        if clash := self._columns.keys() & TRL:
            raise ConfigError(f"The column `{clash.pop()}` would hide an argument of the reward. Rename it.")
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in {*self._columns, *self._given}:
                raise ConfigError(
                    f"reward.function={self._name} needs `{name}`, which is none of the data's columns "
                    f"{sorted(rows[0][1])}. Write it as f(prompts, completions, completion_ids, **columns), "
                    f"f({', '.join(VERL)}) or f({', '.join(OPENRLHF)})."
                )
        for origin, columns in rows if self._given is VERL and "ground_truth" in self._named else ():
            if columns.get(self._answer_key) is None:
                raise ConfigError(
                    f"{origin} has no ground truth in `{self._answer_key}` or `reward_model.ground_truth`. "
                    "Name its column with data.answer_key."
                )

    def __call__(self, attempts: Attempts) -> Any:
        columns, count = attempts.columns, len(attempts.texts)
        if self._given is VERL:
            row = {"data_source": columns.get("data_source"), "extra_info": columns.get("extra_info") or {}}
            calls = [
                row | {"solution_str": text, "ground_truth": columns.get(self._answer_key)} for text in attempts.texts
            ]
            return list(map(_verl_score, self._each(calls)))
        if self._given is OPENRLHF:
            arguments: dict[str, Any] = dict(
                zip(OPENRLHF, openrlhf.request(attempts, self._answer_key).values(), strict=True)
            )
            return openrlhf.scores(self._result(arguments))
        is_chat = not isinstance(attempts.prompt, str)
        arguments = {name: [columns.get(key)] * count for name, key in self._columns.items()} | {
            "prompts": [attempts.prompt] * count,
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in attempts.texts],
            "completion_ids": attempts.ids,
            "trainer_state": SimpleNamespace(global_step=attempts.steps[0], max_steps=attempts.steps[1]),
        }
        return self._result(arguments)

    def _call(self, arguments: dict[str, Any]) -> Any:
        return self._function(
            **{key: value for key, value in arguments.items() if self._takes_all or key in self._named}
        )

    def _result(self, arguments: dict[str, Any]) -> Any:
        result = self._call(arguments)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _each(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """The result of each call, or its error, which must not fail the others."""
        if inspect.iscoroutinefunction(self._function):
            tasks = [self._loop.create_task(self._call(one)) for one in calls]
            return self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        results = []
        for one in calls:
            try:
                results.append(self._result(one))
            except Exception as error:  # the user's code can raise anything
                results.append(error)
        return results


def _verl_score(result: Any) -> Any:
    if not (isinstance(result, Mapping) and isinstance(result.get("score"), Real)):
        return result
    return Score.of(result["score"], {k: float(v) for k, v in result.items() if k != "score" and isinstance(v, Real)})
