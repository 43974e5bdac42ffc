"""What every kind of episode has: a `Player` that leads it, turn by turn, from its prompt to its end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainers.config.schema import RolloutConfig
from trainers.data.tokenized.prompts import Prompt
from trainers.rollout.driver import Policy
from trainers.rollout.episode import Episode
from trainers.rollout.stop_strings import StopStrings
from trainers.rollout.transcript import Transcript
from trainers.user_code.base import Order, Outcome
from trainers.user_code.host import Host

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 20  # An episode starts again if another's call has ended the process that held its state.


class Stopwatch:
    """Adds up the time in which at least one of several things goes on."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._count = 0
        self._since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self._count:
            self._since = time.monotonic()
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self.seconds += time.monotonic() - self._since


@dataclass(frozen=True)
class Play:
    """One episode while it is being played."""

    prompt: Prompt
    episode: Episode
    policy: Policy


class Player:
    """Plays episodes of a single turn. A subclass answers the model, and so gives it further ones."""

    def __init__(self, config: RolloutConfig, transcript: Transcript, host: Host | None = None) -> None:
        self.config = config
        self._stop_strings = StopStrings(config.stop, transcript.turn)
        self.host = host
        self.waiting = Stopwatch()  # It runs while any episode waits for the user's code.

    async def start(self) -> None:
        """Get ready for the first episode, within the event loop."""

    async def close(self) -> None:
        """End what `start` has started."""

    async def play(self, play: Play, step_tokens: int | None) -> Episode:
        """Take the episode to its end, or until its response has grown by `step_tokens`."""
        episode = play.episode
        max_tokens = self.config.max_new_tokens
        limit = min(max_tokens, episode.length + (step_tokens or max_tokens))
        while episode.length < limit:
            drawn, _ = await self._stop_strings.draw(play.policy, episode.last, limit - episode.length, episode.length)
            episode.last = episode.last.with_drawn(drawn)
            if drawn.truncated:
                break
            num_messages = len(episode.messages) + 1
            reply = await self.answer(play)
            is_too_long = episode.length + len(reply) >= max_tokens
            if not reply or is_too_long:
                del episode.messages[num_messages:]  # The model has not seen them.
                episode.last = episode.last.ended(truncated=bool(reply))
                episode.is_finished = True
                return episode
            episode.last = episode.last.with_added(reply)

        episode.is_finished = episode.length >= max_tokens
        episode.last = episode.last.ended(truncated=episode.is_finished)
        if episode.is_finished:
            self.note_cut_turn(play)
        return episode

    async def answer(self, play: Play) -> Sequence[int]:
        """Note the turn that has just ended in the episode's messages, and return the ids to add, if it goes on."""
        return []

    def note_cut_turn(self, play: Play) -> None:
        """Note a last turn that has reached rollout.max_new_tokens."""

    def preview(self, prompt: Prompt) -> tuple[np.ndarray, str]:
        """Return the ids with which an episode begins, and any remark on them."""
        return prompt.ids, ""

    def discard(self, episodes: Sequence[Episode]) -> None:
        """Let go of what was kept for the rewards of these episodes."""

    def order(self, method: str, *arguments: Any, seed: tuple[int, ...] = ()) -> Order:
        return Order(method, arguments, self.config.tool_timeout_seconds, "rollout.tool_timeout_seconds", seed)

    def send(self, order: Order) -> asyncio.Future[Outcome]:
        assert self.host
        return asyncio.wrap_future(self.host.submit(order))

    def tell(self, method: str, *arguments: Any) -> None:
        """Make a call in the user's process whose outcome is of no interest."""
        assert self.host
        self.host.submit(self.order(method, *arguments))

    async def ask(self, play: Play, method: str, *arguments: Any, number: int = 0) -> Outcome:
        """Call the user's code. `number` tells a turn's calls apart, so that each has its own random numbers."""
        # The sample's own stream of random numbers has its key alone.
        order = self.order(method, *arguments, seed=(*play.policy.key, play.episode.turns + 1, number + 1))
        with self.waiting.running():
            outcome = await self.send(order)
        if outcome.has_timed_out:  # The step's own report could be hours away, if every call hangs in turn.
            log.warning(f"A call of a tool or an environment {outcome.failure}.")
        return outcome
