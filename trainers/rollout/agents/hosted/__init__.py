"""The user's code, as the process that hosts it calls it. Nothing here imports torch, which is slow to start."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainers.config.errors import ConfigError

AGENT_REWARD = "the agent's"  # What the plan calls the reward that an agent returns.

Columns = dict[str, Any]
Rows = Sequence[tuple[str, Columns]]  # Each row's origin and columns.
Schema = dict[str, Any]


class Kind(enum.Enum):
    REPLIES = enum.auto()  # rollout.environment is a function of the model's turns.
    TOOLS = enum.auto()
    AGENT = enum.auto()


@dataclass(frozen=True)
class Description:
    """What a rank must know of code that it never imports."""

    kind: Kind
    tools: list[Schema] = field(default_factory=list)  # Those that every episode has.
    # The tools of each environment, by its name in the rows. A single one has the name None.
    environments: dict[str | None, list[Schema]] = field(default_factory=dict)
    rewards: dict[str | None, str] = field(default_factory=dict)  # The class of each one that has `get_reward`.
    async_tools: frozenset[str] = frozenset()


def columns_for(function: Callable[..., Any], columns: Mapping[str, Any], skipped: int = 0) -> Columns:
    """Return the columns that the function takes by keyword, after its first `skipped` parameters."""
    parameters = list(inspect.signature(function).parameters.values())
    positional = {parameter.name for parameter in parameters[:skipped]}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = {parameter.name for parameter in parameters}
    accepted = (set(columns) if takes_any else named) - positional - {"self"}
    return {name: value for name, value in columns.items() if name in accepted}


def require_columns(what: str, function: Callable[..., Any], origin: str, columns: Columns, skipped: int = 0) -> None:
    """Raise ConfigError if the function needs an argument that the row cannot give it."""
    for parameter in list(inspect.signature(function).parameters.values())[skipped:]:
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and parameter.name not in columns:
            raise ConfigError(
                f"{what} needs `{parameter.name}`, and {origin} has only {sorted(columns)}. Add that column, or give "
                "the parameter a default."
            )
