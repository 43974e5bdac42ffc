"""rollout.tools, and rollout.environment as a class: the model calls, and results return in the `tool` role."""

import asyncio
import json
import uuid
from collections.abc import Sequence

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.schema import RolloutConfig
from trainers.data.chat.formatter import read_tools
from trainers.data.chat.messages import Messages, as_messages
from trainers.data.chat.tool_calls import function_of
from trainers.data.chat.toolbox import Toolbox
from trainers.data.tokenized.prompts import Prompt
from trainers.rollout.agents.framing import Framing
from trainers.rollout.agents.hosted import Description
from trainers.rollout.agents.hosted.tools import Lost, ToolResult
from trainers.rollout.agents.parsing import Call, ParsedTurn
from trainers.rollout.agents.player import MAX_ATTEMPTS, Play, Player
from trainers.rollout.agents.prompting import PromptMaker
from trainers.rollout.episode import Episode, Trajectory
from trainers.rollout.transcript import Transcript
from trainers.user_code.base import Outcome
from trainers.user_code.host import Host

CHARACTERS_PER_TOKEN = 64  # Few tokens are longer. Of a result, only so many for each token leave the tool's process.


class _InstanceLost(Exception):
    """The episode's instance has gone with its process, so the episode must start again."""


class ToolPlayer(Player):
    """A call that fails in any way becomes a result like any other, and the episode goes on."""

    def __init__(
        self,
        config: RolloutConfig,
        host: Host,
        description: Description,
        toolbox: Toolbox,
        framing: Framing,
        transcript: Transcript,
        prompts: PromptMaker,
    ) -> None:
        super().__init__(config, transcript, host)
        self._description = description
        self._toolbox = toolbox
        self._framing = framing
        self._parser = framing.choose_parser(transcript, self._toolbox.has_tools)
        self._prompts = prompts

    async def play(self, play: Play, step_tokens: int | None) -> Episode:
        if not self._description.environments:
            return await super().play(play, step_tokens)
        for _ in range(MAX_ATTEMPTS):
            episode = Episode([Trajectory(play.prompt.ids)], instance=uuid.uuid4().hex)
            try:
                await self._play_in_environment(Play(play.prompt, episode, play.policy))
                break
            except _InstanceLost:
                episode.failure = "has lost its process again and again"
        return episode

    async def answer(self, play: Play) -> Sequence[int]:
        episode = play.episode
        _, calls = self._note_turn(play)
        if not calls or episode.turns >= self.config.max_turns:
            return []
        row = self._toolbox.shown_in(play.prompt.row)
        shown = [function_of(tool)["name"] for tool in read_tools(row)]

        # As under TRL, a turn's calls are made in order unless all are async.
        pending = (self._call(play, call, shown, number) for number, call in enumerate(calls))
        if all(call.name in self._description.async_tools for call in calls):
            results = await asyncio.gather(*pending)
        else:
            results = [await result for result in pending]
        if episode.failure:
            return []

        names = [call.name if call.name in shown else "unknown" for call in calls]
        messages = [{"role": "tool", "name": name, "content": text} for name, text in zip(names, results, strict=True)]
        episode.messages += messages
        try:
            return self._framing.after_turn(int(episode.last.response.ids[-1]), names, messages, row)
        except ConfigError as error:
            episode.failure = f"returned what cannot be shown to the model ({error})"
            return []

    def note_cut_turn(self, play: Play) -> None:
        self._note_turn(play)

    def preview(self, prompt: Prompt) -> tuple[np.ndarray, str]:
        if not self._description.environments:
            return prompt.ids, ""
        assert self.host
        outcome = self.host.submit(self.order("reset", "preview", prompt.row.columns, seed=(0,))).result()
        self.tell("discard", ["preview"])
        episode = Episode([Trajectory(prompt.ids)])
        self._begin(episode, prompt, outcome)
        return episode.last.prompt_ids, f"The environment {episode.failure}." if episode.failure else ""

    def discard(self, episodes: Sequence[Episode]) -> None:
        names = [episode.instance for episode in episodes if episode.instance]
        if names:
            self.tell("discard", names)

    async def _play_in_environment(self, play: Play) -> None:
        episode = play.episode
        reset = await self.ask(play, "reset", episode.instance, play.prompt.row.columns)
        self._begin(episode, play.prompt, reset)
        if episode.failure:
            return
        await super().play(play, step_tokens=None)

        name = self._description.rewards.get(self._toolbox.environment_of(play.prompt.row))
        if episode.failure or name is None:
            return
        outcome = await self.ask(play, "get_reward", episode.instance)
        if outcome.value is Lost.INSTANCE:
            raise _InstanceLost
        if outcome.failure:
            episode.failure = f"{outcome.failure} in `get_reward`"
        elif outcome.value is not None:
            episode.rewards[name] = outcome.value

    def _begin(self, episode: Episode, prompt: Prompt, reset: Outcome) -> None:
        """Give the episode the prompt that comes of its `reset`."""
        if reset.failure:
            episode.failure = f"{reset.failure} in `reset`"
        elif reset.value:
            episode.prompt = _with_text(as_messages(prompt.content, "user"), reset.value)
            try:
                episode.last = Trajectory(self._prompts.encode(episode.prompt, self._toolbox.shown_in(prompt.row)))
            except ConfigError as error:
                episode.failure = f"made a prompt that cannot be used ({error})"
        elif not prompt.content:
            episode.failure = "returned no text from `reset`, and the row has no `prompt`"

    def _note_turn(self, play: Play) -> ParsedTurn:
        episode = play.episode
        ids = episode.last.ids
        start = episode.last.turn_start
        tools = read_tools(self._toolbox.shown_in(play.prompt.row))
        parsed = self._parser.parse(ids[:start], ids[start:].tolist(), tools)
        episode.messages.append(parsed.message)
        episode.turns += 1
        return parsed

    async def _call(self, play: Play, call: Call, shown: Sequence[str], number: int) -> str:
        """Return the result of a call, as the model will see it."""
        episode = play.episode
        max_tokens = self.config.max_reply_tokens
        if episode.failure:
            return ""
        episode.calls += 1
        failure = call.fault(shown)
        if failure:
            text = call.error or f"Tool {call.name:.80} not found. The tools are: {', '.join(shown)}."
        else:
            arguments = (episode.instance, call.name, call.arguments, CHARACTERS_PER_TOKEN * max_tokens + 1)
            outcome = await self.ask(play, "call", *arguments, number=number)
            if outcome.value is Lost.INSTANCE:
                raise _InstanceLost
            if outcome.has_ended_process and episode.instance:
                episode.failure = f"{outcome.failure} in `{call.name}`, and its state is lost"
            result = outcome.value or _result_of_lost_call(outcome)
            text = result.text
            failure = f"`{call.name}` {result.failure}" if result.failure else None

        text, is_cut = self._framing.cut(text, max_tokens)
        episode.cut_results += is_cut
        if not failure:
            return text
        episode.call_errors.append(failure)
        return json.dumps({"error": text}, ensure_ascii=False)


def _result_of_lost_call(outcome: Outcome) -> ToolResult:
    """Return what the model is told of a call that has never returned."""
    text = "The call has timed out." if outcome.has_timed_out else "The tool has crashed."
    return ToolResult(text, outcome.failure)


def _with_text(messages: Messages, text: str) -> Messages:
    """Return the messages with the text at the end of the user's last one, or in a new one if they end otherwise."""
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": text}]
    return [*earlier, last | {"content": last["content"] + text}]
