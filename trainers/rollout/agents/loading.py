"""Starts the user's code that a config's episodes run, and chooses their player."""

import functools
import itertools
from collections.abc import Sequence

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, RolloutConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.tool_calls import function_of
from trainers.data.chat.toolbox import Toolbox
from trainers.data.tokenized.prompts import Prompt
from trainers.models.source import ModelSource
from trainers.rollout.agents.framing import Framing
from trainers.rollout.agents.hosted import AGENT_REWARD, Description, Kind
from trainers.rollout.agents.hosted.loading import load_handler
from trainers.rollout.agents.player import Player
from trainers.rollout.agents.prompting import PromptMaker
from trainers.rollout.agents.replies import ReplyPlayer
from trainers.rollout.agents.tools import ToolPlayer
from trainers.rollout.transcript import Transcript
from trainers.user_code.host import Host


class EpisodeCode:
    """The tools, the environment or the agent of a run, in their process. Prompts cannot be tokenized without it."""

    def __init__(self, config: Config) -> None:
        rollout = config.rollout
        self._config = rollout
        self.host = Host(
            _key_of_code(rollout), functools.partial(load_handler, rollout), config.hw.timeout_minutes * 60
        )
        try:
            self.description: Description = self.host.set_up("describe")
            if rollout.step_tokens and self.description.environments:
                raise ConfigError(
                    "rollout.step_tokens needs episodes that a checkpoint can hold, and an instance of "
                    "rollout.environment lives in one process. Leave it out, or write the methods as rollout.tools."
                )
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def toolbox(self) -> Toolbox | None:
        """The tools that prompts show. An agent shows its own."""
        if self.description.kind is not Kind.TOOLS:
            return None
        return Toolbox(self.description.tools, self.description.environments)

    @property
    def is_agent(self) -> bool:
        return self.description.kind is Kind.AGENT

    @property
    def makes_prompts(self) -> bool:
        """Whether the model may get other prompts than the rows', whose lengths nobody knows at the start."""
        return self.is_agent or bool(self.description.environments)

    @property
    def has_calls(self) -> bool:
        """Whether the model's turns are read as messages, in which it may call tools."""
        return self.description.kind is not Kind.REPLIES

    @property
    def reward_names(self) -> list[str]:
        """What may give an episode a reward of its own: the agent, or each class with `get_reward`."""
        return [AGENT_REWARD] if self.is_agent else list(dict.fromkeys(self.description.rewards.values()))

    @property
    def always_gives_rewards(self) -> bool:
        rewards = self.description.rewards
        return bool(rewards) and rewards.keys() == self.description.environments.keys()

    @property
    def _shows_tools(self) -> bool:
        return self.toolbox is not None and self.toolbox.has_tools

    def describe(self) -> str:
        """Return the plan's line on episodes."""
        config = self._config
        turns = f"up to {config.max_turns} turns"
        if self.is_agent:
            return f"{turns}, led by your `{str(config.agent).rpartition(':')[2]}`"
        schemas = itertools.chain(self.description.tools, *self.description.environments.values())
        names = ", ".join(dict.fromkeys(function_of(schema)["name"] for schema in schemas))
        source = names or str(config.environment).rpartition(":")[2]
        line = f"{turns}, with {source}"
        if config.max_reply_tokens < config.max_new_tokens:
            line += f"; results up to {config.max_reply_tokens} tokens"
        return line

    def check_template(self, chat: ChatFormatter, model: ModelSource) -> None:
        """Refuse a chat template that does not show the tools, or whose calls could not be read."""
        if self._shows_tools:
            Framing(chat, model.stop_ids).choose_parser(Transcript(model.tokenizer, model.stop_ids))

    def stop_at_calls(self, chat: ChatFormatter, model: ModelSource) -> None:
        """Have the model's turn end with the token by which it hands over to its tools."""
        if self.is_agent or self._shows_tools:
            token = Framing(chat, model.stop_ids).call_closing_token
            if token:
                model.end_with(token, ends_reply=False)

    def player(self, chat: ChatFormatter, transcript: Transcript, model: ModelSource, prompt_limit: int) -> Player:
        if self.description.kind is Kind.REPLIES:
            return ReplyPlayer(self._config, self.host, chat, transcript)
        framing = Framing(chat, model.stop_ids)
        prompts = PromptMaker(chat, prompt_limit)
        if self.toolbox:
            return ToolPlayer(self._config, self.host, self.description, self.toolbox, framing, transcript, prompts)
        from trainers.rollout.agents.agent import AgentPlayer  # It needs aiohttp.

        return AgentPlayer(self._config, self.host, framing, transcript, prompts)

    def check_rows(self, prompts: Sequence[Prompt]) -> None:
        """Raise ConfigError if the code needs a column that a row lacks."""
        self.host.set_up("check", [(prompt.row.origin, prompt.row.columns) for prompt in prompts])

    def close(self) -> None:
        self.host.close()


def _key_of_code(rollout: RolloutConfig) -> str:
    """Return the key by which messages name the user's code."""
    if rollout.agent:
        return "rollout.agent"
    if rollout.environment:
        return "rollout.environment"
    return "rollout.tools"
