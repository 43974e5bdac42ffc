"""The user's function in rollout.environment, as its own process calls it."""

import inspect
from collections.abc import Awaitable
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.targets import load_target
from trainers.user_code.base import Handler, quoted


class EnvironmentFunction(Handler):
    """Gives the function the model's turns, and those of the row's columns that it names."""

    def __init__(self, target: str) -> None:
        self.function = load_target("rollout.environment", target)
        parameters = inspect.signature(self.function).parameters
        if not parameters:
            raise ConfigError(f"rollout.environment={target} must be f(turns, **columns).")
        self._takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self._turns_parameter, *self._column_parameters = parameters

    def __call__(self, request: tuple[list[str], dict[str, Any]]) -> Awaitable[str | None] | str | None:
        turns, columns = request
        arguments = {name: value for name, value in columns.items() if self._takes_column(name)}
        reply = self.function(turns, **arguments)
        if inspect.isawaitable(reply):
            return _text_later(reply)
        return _text(reply)

    def _takes_column(self, name: str) -> bool:
        if name == self._turns_parameter:
            return False
        return self._takes_any_keyword or name in self._column_parameters


def _text(reply: Any) -> str | None:
    if reply is None:
        return None
    if not isinstance(reply, str):
        raise TypeError(f"it returned {quoted(reply)}, and not text or None")
    return str.__str__(reply)  # The rank cannot unpickle a subclass of the user's.


async def _text_later(reply: Awaitable[Any]) -> str | None:
    return _text(await reply)
