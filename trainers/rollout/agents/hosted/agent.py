"""The function in rollout.agent, which gets an OpenAI client for its episode."""

import inspect
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from trainers.config.errors import ConfigError
from trainers.rollout.agents.hosted import Columns, Description, Kind, Rows, columns_for, require_columns
from trainers.user_code.base import Handler, Overlap, Traits, score_of
from trainers.user_code.overlap import tasks


class AgentHandler(Handler):
    traits = Traits(Overlap.HOSTED)

    def __init__(self, target: str, function: Callable[..., Any]) -> None:
        if not (find_spec("openai") and find_spec("aiohttp")):
            raise ConfigError("rollout.agent needs two more packages. Run `pip install openai aiohttp`.")
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        if not (is_async and inspect.signature(function).parameters):
            raise ConfigError(f"rollout.agent={target} must be written as `async def f(client, **row)`.")
        import openai

        self.function = function
        self._target = target
        self._openai = openai
        self._jobs: dict[str, tasks.Job] = {}  # By their episodes' keys.

    async def describe(self) -> Description:
        return Description(Kind.AGENT)

    async def check(self, rows: Rows) -> ConfigError | None:
        try:
            for origin, columns in rows:
                require_columns(f"rollout.agent={self._target}", self.function, origin, columns, skipped=1)
        except ConfigError as error:
            return error
        return None

    async def play(self, url: str, key: str, columns: Columns) -> float | None:
        """Run one episode, and return its reward."""
        self._jobs[key] = tasks.current_job.get()
        # The endpoint is plain HTTP on loopback. No proxy may see it, and loading certificates would take 30 ms.
        connection = self._openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        try:
            async with self._openai.AsyncOpenAI(
                base_url=url, api_key=key, timeout=None, http_client=connection
            ) as client:
                return score_of(await self.function(client, **columns_for(self.function, columns, skipped=1)))
        except Exception as error:
            if not isinstance(error, self._openai.BadRequestError):  # The rank knows why it has refused a request.
                traceback.print_exc()
            raise
        finally:
            del self._jobs[key]

    async def note_answer(self, key: str) -> None:
        if key in self._jobs:
            self._jobs[key].restart_clock()

    async def seconds_since_answer(self, key: str) -> float:
        """Return for how long the agent has been at work, without the time in which others had the thread."""
        return self._jobs[key].seconds if key in self._jobs else 0.0

    async def cancel(self, key: str) -> None:
        job = self._jobs.get(key)
        if job and job.task:
            job.time_out()
            job.task.cancel()
