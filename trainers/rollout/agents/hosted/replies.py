"""A function in rollout.environment, which is given the model's turns and returns a reply."""

import functools
from collections.abc import Callable
from typing import Any

from trainers.config.python_objects import name_of
from trainers.rollout.agents.hosted import Columns, Description, Kind, Rows, columns_for
from trainers.user_code.base import Handler, Overlap, Traits, quoted
from trainers.user_code.overlap.cooperative import Cooperative


class ReplyHandler(Handler):
    traits = Traits(Overlap.HOSTED)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._calls = Cooperative(name_of(function), function)

    async def describe(self) -> Description:
        return Description(Kind.REPLIES)

    async def check(self, rows: Rows) -> None:
        """A row that lacks one of the function's columns fails its own episodes."""

    async def reply(self, turns: list[str], columns: Columns) -> str | None:
        call = functools.partial(self.function, turns, **columns_for(self.function, columns, skipped=1))
        reply = await self._calls.run(call)
        if reply is None:
            return None
        if not isinstance(reply, str):
            raise TypeError(f"it returned {quoted(reply)}, and not text or None")
        return str.__str__(reply)  # The rank cannot unpickle a subclass of the user's.
