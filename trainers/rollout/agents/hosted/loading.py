"""Imports the code that the `rollout` block names, and chooses the handler that calls it."""

import functools
import inspect
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import RolloutConfig
from trainers.config.targets import load_target
from trainers.rollout.agents.hosted.agent import AgentHandler
from trainers.rollout.agents.hosted.replies import ReplyHandler
from trainers.rollout.agents.hosted.tools import ToolHandler
from trainers.user_code.base import Handler
from trainers.user_code.overlap import interleaver


def load_handler(config: RolloutConfig) -> Handler:
    if config.agent:
        return AgentHandler(config.agent, load_target("rollout.agent", config.agent))
    interleaver.prepare()
    tools = [load_target("rollout.tools", target) for target in config.tools]
    if not config.environment:
        return ToolHandler(tools, factories={})

    environment = load_target("rollout.environment", config.environment, may_be_dict=True)
    if isinstance(environment, dict):
        return ToolHandler(tools, environment)
    if not _takes_turns(environment):
        return ToolHandler(tools, {None: environment})
    if tools:
        raise ConfigError(
            f"rollout.environment={config.environment} answers every turn, so the model could not call rollout.tools. "
            "Make it a tool too, or leave the tools out."
        )
    return ReplyHandler(environment)


def _takes_turns(environment: Any) -> bool:
    """Return whether it is a function of the model's turns, and not a class or a function that makes an instance."""
    inner = environment.func if isinstance(environment, functools.partial) else environment
    parameters = [] if inspect.isclass(inner) else list(inspect.signature(environment).parameters.values())
    if not parameters:
        return False
    first = parameters[0]
    return first.name == "turns" or (first.default is first.empty and first.kind is not first.VAR_KEYWORD)
