"""Tools and environments in TRL's form: typed functions, and classes whose public methods are such functions."""

import asyncio
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from trainers.config.errors import ConfigError, brief
from trainers.config.python_objects import name_of
from trainers.config.secrets.scrubbing import scrub
from trainers.rollout.agents.hosted import Columns, Description, Kind, Rows, Schema, require_columns
from trainers.rollout.agents.hosted.environments import Environment, LostInstance
from trainers.user_code.base import Handler, Outcome, Overlap, Traits, quoted, score_of
from trainers.user_code.overlap import tasks
from trainers.user_code.overlap.cooperative import Cooperative

Function = Callable[..., Any]


class Lost(enum.Enum):
    """The answer for an instance that has gone with an earlier process."""

    INSTANCE = enum.auto()


class ToolResult(NamedTuple):
    text: str  # What the tool has returned, or the message of its error.
    failure: str | None = None  # It completes the sentence "The tool ...".


class _Reward(NamedTuple):
    """A reward function that runs beside the instances."""

    handler: Handler
    calls: Cooperative | None  # Without it, each call has a thread.
    limit: asyncio.Semaphore  # on the calls that run at once


class ToolHandler(Handler):
    """Holds an instance for each open episode, and the rewards that may read those."""

    traits = Traits(Overlap.HOSTED)

    def __init__(self, tools: Sequence[Function], factories: Mapping[str | None, Function]) -> None:
        schemas = [_schema_of(tool, "rollout.tools") for tool in tools]
        self._tools = {_name(schema): tool for schema, tool in zip(schemas, tools, strict=True)}
        self._environments = {name: Environment(factory) for name, factory in factories.items()}
        self._description = self._describe(schemas)
        self._tool_calls = {name: Cooperative(name, tool) for name, tool in self._tools.items()}
        self._instances: dict[str, tuple[Any, Environment]] = {}
        self._rewards: dict[str, _Reward] = {}

    async def describe(self) -> Description:
        return self._description

    async def check(self, rows: Rows) -> ConfigError | None:
        if not self._environments:
            return None
        try:
            for origin, columns in rows:
                environment, columns = self._environment_for(columns)
                what = f"`{type(environment.example).__name__}.reset`"
                require_columns(what, environment.example.reset, origin, columns)
        except ConfigError as error:
            return error
        return None

    async def reset(self, name: str, columns: Columns) -> str | None:
        """Make an episode's instance, and return the text that it adds to the prompt."""
        environment, columns = self._environment_for(columns)
        instance = await environment.take()
        self._instances[name] = (instance, environment)
        text = await environment.reset(instance, columns)
        if not isinstance(text, str | None):
            raise TypeError(f"`reset` returned {quoted(text)}, and not text or None")
        return text and _plain(text)

    async def call(self, name: str | None, tool: str, arguments: Columns, characters: int) -> ToolResult | Lost:
        """Call one of the tools or of the instance's methods, and return up to so many characters."""
        if tool in self._tools:
            function, calls = self._tools[tool], self._tool_calls[tool]
        elif name in self._instances:
            instance, environment = self._instances[name]
            function, calls = getattr(instance, tool), environment.calls
        else:
            return Lost.INSTANCE
        try:
            result = await calls.run(functools.partial(function, **arguments))
            return ToolResult(_plain(str(result)[:characters]))
        except Exception as error:  # The user's code can raise anything.
            message = str(error)[:characters] or type(error).__name__
            return ToolResult(_plain(scrub(message)), Outcome.of_error(error).failure)

    async def get_reward(self, name: str) -> float | Lost | None:
        if name not in self._instances:
            return Lost.INSTANCE
        instance, environment = self._instances[name]
        return score_of(await environment.calls.run(instance.get_reward))

    async def discard(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._instances:
                instance, environment = self._instances.pop(name)
                environment.give_back(instance)

    async def add_reward(
        self, key: str, build: Callable[[], Handler], concurrency: int, thread_safe: bool | None
    ) -> Traits | ConfigError:
        """Take in a reward function. As under TRL, it gets the instances themselves, and shares their module."""
        try:
            handler = build()
        except ConfigError as error:
            return error
        calls = None if thread_safe else Cooperative(name_of(handler.function), handler.function)
        limit = asyncio.Semaphore(1 if thread_safe is False else concurrency)
        self._rewards[key] = _Reward(handler, calls, limit)
        return handler.traits

    async def score(self, key: str, inputs: Any) -> Any:
        """Return the grades of a `RewardInput`, which has the names of its instances in their place."""
        handler, calls, limit = self._rewards[key]
        instances = [self._instance_or_stand_in(name) for name in inputs.environments]
        call = functools.partial(handler, dataclasses.replace(inputs, environments=instances))
        job = tasks.current_job.get()
        job.stop_clock()
        async with limit:
            job.restart_clock()
            if calls:
                return await calls.run(call, requests=len(instances))
            grades = await asyncio.to_thread(call)
            return await grades if inspect.isawaitable(grades) else grades

    def _instance_or_stand_in(self, name: str) -> Any:
        if name not in self._instances:
            return LostInstance()
        instance, _ = self._instances[name]
        return instance

    def _environment_for(self, columns: Columns) -> tuple[Environment, Columns]:
        """Return the row's environment, and the columns that it gets."""
        if None in self._environments:
            return self._environments[None], columns
        others = dict(columns)
        return self._environments[others.pop("environment")], others

    def _describe(self, schemas: list[Schema]) -> Description:
        functions = list(self._tools.items())
        by_environment = {}
        rewards = {}
        for name, environment in self._environments.items():
            by_environment[name] = [_schema_of(tool, "rollout.environment") for tool in environment.tools.values()]
            functions += environment.tools.items()
            if hasattr(environment.example, "get_reward"):
                rewards[name] = type(environment.example).__name__
        for own in by_environment.values() or [[]]:
            names = [_name(schema) for schema in schemas + own]
            repeated = [name for name in names if names.count(name) > 1]
            if repeated:
                raise ConfigError(f"Two tools have the name `{repeated[0]}`, so a call could mean either. Rename one.")
        sync_tools = {name for name, function in functions if not inspect.iscoroutinefunction(function)}
        async_tools = frozenset(name for name, _ in functions if name not in sync_tools)
        return Description(Kind.TOOLS, schemas, by_environment, rewards, async_tools)


def _schema_of(tool: Function, key: str) -> Schema:
    """Return what `apply_chat_template(tools=...)` makes of a function."""
    if inspect.isclass(tool):
        raise ConfigError(f"{key}: `{name_of(tool)}` is a class. To offer its methods, give it as rollout.environment.")
    from transformers.utils import chat_template_utils

    # It would import torch, which takes seconds, only to look for tensors among the types.
    chat_template_utils.is_torch_available = lambda: "torch" in sys.modules
    try:
        return chat_template_utils.get_json_schema(tool)
    except Exception as error:  # It has errors of its own, and evaluates the user's type hints.
        hint = " If it is no tool, begin its name with an underscore." if inspect.ismethod(tool) else ""
        raise ConfigError(
            f"{key}: `{name_of(tool)}` cannot be described to the model ({brief(error)}). Give each parameter a type, "
            f"and a line under `Args:` in the docstring.{hint}"
        ) from error


def _name(schema: Schema) -> str:
    return schema["function"]["name"]


def _plain(text: str) -> str:
    """Return a plain `str` that a tokenizer takes, which one with half a surrogate pair is not."""
    return text.encode(errors="replace").decode()
