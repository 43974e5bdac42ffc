"""rollout.agent: the user's own loop leads the episode, and reaches the model through an OpenAI client."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time

import numpy as np

from trainers.config.schema import RolloutConfig
from trainers.data.chat.messages import Message, Messages
from trainers.data.chat.tool_calls import function_of, with_function
from trainers.data.row import parse_if_json
from trainers.data.tokenized.prompts import Prompt
from trainers.rollout.agents.completions import OUT_OF_TOKENS, OUT_OF_TURNS, Completions, Service
from trainers.rollout.agents.conversation import Exchange, first_and_last, trajectories_of
from trainers.rollout.agents.endpoint import Body, Endpoint
from trainers.rollout.agents.framing import Framing
from trainers.rollout.agents.hosted import AGENT_REWARD
from trainers.rollout.agents.player import MAX_ATTEMPTS, Play, Player
from trainers.rollout.agents.prompting import PromptMaker
from trainers.rollout.episode import Episode
from trainers.rollout.transcript import Transcript
from trainers.user_code.base import Order, Outcome
from trainers.user_code.host import Host

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class _Activity:
    """Tells for how long an agent has run its own code, with no request in flight."""

    def __init__(self, player: Player) -> None:
        self.key = ""  # That of its episode.
        self._player = player
        self._requests = 0  # Those in flight.
        self._is_closed = False
        self._since = 0.0
        self._own_time = contextlib.ExitStack()
        self._begin_own_time()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._requests else time.monotonic() - self._since

    async def serve(self, completions: Completions, body: Body) -> list[Exchange]:
        self._requests += 1
        self._own_time.close()
        try:
            return await completions.complete(body)
        finally:
            self._requests -= 1
            if not self._requests and not self._is_closed:
                self._begin_own_time()
                self._player.tell("note_answer", self.key)

    def close(self) -> None:
        self._is_closed = True
        self._own_time.close()

    def _begin_own_time(self) -> None:
        self._since = time.monotonic()
        self._own_time.enter_context(self._player.waiting.running())


class AgentPlayer(Player):
    """All that the model has told the agent is trained on, with the episode's one advantage."""

    def __init__(
        self, config: RolloutConfig, host: Host, framing: Framing, transcript: Transcript, prompts: PromptMaker
    ) -> None:
        super().__init__(config, transcript, host)
        parser_for = functools.cache(functools.partial(framing.choose_parser, transcript))
        self._service = Service(config, framing, prompts, parser_for)
        self._endpoint = Endpoint()

    async def start(self) -> None:
        await self._endpoint.start()

    async def close(self) -> None:
        await self._endpoint.close()

    async def play(self, play: Play, step_tokens: int | None) -> Episode:
        for _ in range(MAX_ATTEMPTS):
            completions = Completions(self._service, play)
            outcome = await self._run(play, completions)
            if not (outcome.is_transient and outcome.has_ended_process):
                break

        episode = play.episode
        episode.is_finished = True
        exchanges = [exchange for exchange in completions.exchanges if exchange.is_delivered]
        if exchanges:
            _record(episode, exchanges)

        refusal = completions.last_refusal
        if refusal and refusal.code == OUT_OF_TOKENS:
            episode.last = episode.last.ended(truncated=True)
        if outcome.value is not None:
            episode.rewards[AGENT_REWARD] = outcome.value
        elif outcome.failure and refusal and refusal.code in (OUT_OF_TOKENS, OUT_OF_TURNS):
            log.warning(f"{refusal} The agent has not caught that error, so such episodes are left to reward=.")
        elif outcome.failure:
            episode.failure = f"made a request that was refused ({refusal})" if refusal else outcome.failure
        return episode

    def preview(self, prompt: Prompt) -> tuple[np.ndarray, str]:
        return prompt.ids, "The agent gets this row, and writes the model's prompts itself."

    async def _run(self, play: Play, completions: Completions) -> Outcome:
        """Return what the agent returns. It may take any time, but not between two requests."""
        timeout = self.config.tool_timeout_seconds
        activity = _Activity(self)
        activity.key = self._endpoint.open_session(functools.partial(activity.serve, completions))
        arguments = (self._endpoint.url, activity.key, play.prompt.row.columns)
        try:
            running = self.send(Order("play", arguments, seed=(*play.policy.key, 1), is_repeatable=False))
            while not running.done():
                if await self._has_hung(activity) and not running.done():
                    self.tell("cancel", activity.key)
                    return Outcome(failure=f"made no request for longer than rollout.tool_timeout_seconds={timeout:g}")
                await asyncio.wait([running], timeout=max(timeout - activity.idle_seconds, POLL_SECONDS))
            return running.result()
        finally:
            self._endpoint.close_session(activity.key)
            activity.close()

    async def _has_hung(self, activity: _Activity) -> bool:
        """Our own clock only suggests it. Other agents may have had the thread, or a request may still be unread."""
        timeout = self.config.tool_timeout_seconds
        if activity.idle_seconds <= timeout:
            return False
        own_seconds = await self.send(self.order("seconds_since_answer", activity.key))
        await asyncio.sleep(POLL_SECONDS)
        return min(own_seconds.value or 0.0, activity.idle_seconds) > timeout


def _record(episode: Episode, exchanges: list[Exchange]) -> None:
    """Fill in the episode. Its prompt is the first request, and its messages are what the last adds to that."""
    first, latest = first_and_last(exchanges)
    episode.trajectories = trajectories_of(exchanges, latest)
    episode.turns = len(exchanges)
    opening = first.messages[:-1]
    last = latest.messages
    shared = _count_shared(opening, last[:-1])
    episode.prompt = opening
    episode.messages = [_as_trl_has_it(message) for message in last[shared:]]
    for exchange in exchanges:
        shown = [function_of(tool).get("name") for tool in exchange.tools]
        episode.calls += len(exchange.calls)
        episode.call_errors += filter(None, (call.fault(shown) for call in exchange.calls))


def _count_shared(one: Messages, other: Messages) -> int:
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _as_trl_has_it(message: Message) -> Message:
    """Return the message with its calls' arguments as dicts, where OpenAI's form has JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        calls.append(with_function(call, arguments=parse_if_json(function_of(call).get("arguments"), "a call")))
    return message | {"tool_calls": calls} if calls else message
