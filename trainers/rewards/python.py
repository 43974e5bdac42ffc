"""reward=python: the user's function, called as TRL calls it."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.rewards.base import Attempts

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


class PythonReward:
    def __init__(self, config: Config) -> None:
        self._name = str(config.reward.function)
        self._function = load_target("reward.function", self._name)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._columns: set[str] = set()
        self._loop = asyncio.new_event_loop()  # one for the run, since a user's client may be bound to it

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        self._columns = {name for _, columns in rows for name in columns}
        if clash := self._columns.intersection(_ALWAYS_GIVEN):
            raise ConfigError(f"The column `{clash.pop()}` would hide an argument of the reward. Rename it.")
        for parameter in self._named:
            if parameter.default is parameter.empty and parameter.name not in {
                *self._columns,
                *_ALWAYS_GIVEN,
            }:
                raise ConfigError(
                    f"reward.function={self._name} needs `{parameter.name}`, which is none of the data's columns "
                    f"{sorted(self._columns)}. Write it as f(prompts, completions, completion_ids, **columns)."
                )

    def __call__(self, attempts: Attempts) -> Any:
        count = len(attempts.texts)
        is_chat = not isinstance(attempts.prompt, str)
        arguments = {name: [attempts.columns.get(name)] * count for name in self._columns} | {
            "prompts": [attempts.prompt] * count,
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in attempts.texts],
            "completion_ids": attempts.ids,
        }
        if not self._takes_all:
            arguments = {p.name: arguments[p.name] for p in self._named if p.name in arguments}
        result = self._function(**arguments)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result
