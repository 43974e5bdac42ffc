"""The user's function in rollout.environment, as its own process calls it."""

import inspect
from collections.abc import Awaitable
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.targets import load_target
from trainers.user_code.base import Handler, quoted


class EnvironmentFunction(Handler):
    def __init__(self, target: str) -> None:
        self._function = load_target("rollout.environment", target)
        parameters = inspect.signature(self._function).parameters
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not parameters:
            raise ConfigError(f"rollout.environment={target} must be f(turns, **columns).")
        self._first, *self._named = list(parameters)

    def __call__(self, request: tuple[list[str], dict[str, Any]]) -> Awaitable[str | None] | str | None:
        turns, columns = request
        wanted = {k: v for k, v in columns.items() if k != self._first and (self._takes_all or k in self._named)}
        reply = self._function(turns, **wanted)
        return _text_later(reply) if inspect.isawaitable(reply) else _text(reply)


def _text(reply: Any) -> str | None:
    if not isinstance(reply, str | None):
        raise TypeError(f"it returned {quoted(reply)}, and not text or None")
    return None if reply is None else str.__str__(reply)  # The rank cannot unpickle a subclass of the user's.


async def _text_later(reply: Awaitable[Any]) -> str | None:
    return _text(await reply)
