"""rollout.environment: a function that answers each of the model's turns, as a tool or a retriever does."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.row import Row
from trainers.distributed.peers import Stop
from trainers.rollout.agents.environment_function import EnvironmentFunction
from trainers.rollout.base import Response
from trainers.rollout.transcript import Transcript, turns
from trainers.user_code.base import Outcome
from trainers.user_code.caller import Caller, Limits, result

_SAID, _REPLY = "\ue000", "\ue001"  # of private use, so no template treats them specially

Turns = Sequence[list[int]]  # The ids of the model's own, each with the token that ends it.


class Environment:
    def __init__(
        self, config: Config, chat: ChatFormatter, transcript: Transcript, on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called while a call lasts, and raises Stop if the run is to end."""
        self.max_turns = config.rollout.max_turns
        self._max_reply_tokens = config.rollout.max_reply_tokens
        self._tokenizer, self._transcript, self._on_progress = chat.tokenizer, transcript, on_progress
        self._before, self._after = (self._encode(text) for text in _frame(chat))
        limits = Limits(
            timeout=config.rollout.tool_timeout_seconds,
            timeout_key="rollout.tool_timeout_seconds",
            start_timeout=config.hw.timeout_minutes * 60,
        )
        build = functools.partial(EnvironmentFunction, str(config.rollout.environment))
        self._caller = Caller("rollout.environment", build, limits)
        self._prompts = itertools.count()

    def episodes(self, row: Row) -> "Episodes":
        return Episodes(self, row, next(self._prompts))

    def ask(self, row: Row, prompt: int, turns: Turns) -> Outcome:
        """Return the ids of the reply, or the failure. With no ids, the response is over."""
        texts = [self._transcript.turn(turn) for turn in turns]
        try:
            self._on_progress()
            outcome = result(self._caller.submit((texts, row.columns), prompt), self._on_progress)
        except Stop:
            return Outcome()  # The sampler hears of it next, at a point where ranks that sample as one can agree.
        if outcome.value is None:
            return outcome
        # A retrieved page must not be able to close its turn, or open another.
        ids = self._encode(outcome.value, split_special_tokens=True)[: self._max_reply_tokens]
        has_closed = self._before[:1] == turns[-1][-1:]
        return Outcome([*self._before[has_closed:], *ids, *self._after])

    def close(self) -> None:
        self._caller.close()

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


class Episodes:
    """The responses to one prompt. To a sampler, a call that fails just ends its response."""

    def __init__(self, environment: Environment, row: Row, prompt: int) -> None:
        self._environment, self._row, self._prompt = environment, row, prompt
        self._asked: dict[tuple[int, ...], str | None] = {}  # Each call's failure, by the turns that led to it.

    def reply(self, turns: Turns) -> list[int]:
        if len(turns) >= self._environment.max_turns:
            return []
        outcome = self._environment.ask(self._row, self._prompt, turns)
        self._asked[_key(turns)] = self._asked.get(_key(turns)) or outcome.failure
        return outcome.value or []

    def failure(self, response: Response) -> str | None:
        return self._asked.get(_key(turns(response)))

    def calls(self, response: Response) -> int:
        """Responses that are alike may share a call. It counts for each, so that the layout makes no difference."""
        own = turns(response)
        return len(own) - 1 + (_key(own) in self._asked)


def _key(turns: Turns) -> tuple[int, ...]:
    return tuple(itertools.chain.from_iterable(turns))


def _frame(chat: ChatFormatter) -> tuple[str, str]:
    """What the template writes between the assistant's words and a user's reply, and from there to the next turn."""
    turns = [{"role": role, "content": text} for role, text in (("user", "?"), ("assistant", _SAID), ("user", _REPLY))]
    text = chat.render(turns, Row({}, "a conversation of three turns"), add_generation_prompt=True)
    before, mark, after = text.partition(_SAID)[2].partition(_REPLY)
    if not mark:
        raise ConfigError("The chat template does not show a second turn of the user's. Check data.chat_template.")
    return before, after
